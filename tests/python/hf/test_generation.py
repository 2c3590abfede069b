"""A quantized model is compiled and counted as the unquantized one is."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from torch._dynamo.backends.common import aot_autograd
from torch.utils import _pytree

import blockscale as bs
from support.models import IDS, SETTINGS, small_model


@pytest.mark.parametrize(
    ("kind", "format"), [("llama", "nvfp4"), ("llama", "fp8"), ("qwen3_moe", "mxfp4")]
)
def test_a_static_cache_gives_one_graph_with_static_weights(auto_device, kind, format):
    model = small_model(kind, num_hidden_layers=1, intermediate_size=128).to(auto_device)
    model, graphs = bs.hf.quantize(model, format), []

    def record(graph, inputs):
        """What Inductor is given, and decides on CUDA graphs by."""
        facts = torch._guards.TracingContext.get().fw_metadata
        static = set(facts.static_input_indices)
        assert {i for i, each in enumerate(facts.input_info) if each.mutates_data} <= static
        assert len(inputs) - len(static) <= 3  # the ids, the positions and the mask
        values = _pytree.tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
        assert {v.device.type for v in values if torch.is_tensor(v) and v.dim()} == {auto_device}
        graphs.append(graph)
        return graph

    def backend(graph, inputs, **options):
        return aot_autograd(fw_compiler=record, keep_inference_input_mutations=True)(graph, inputs)

    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    ids = IDS[:, :6].to(auto_device)
    options = {
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": 5,
        "do_sample": False,
        "pad_token_id": 0,
        "cache_implementation": "static",
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    torch.compiler.reset()
    with bs.options(batch_invariant=True):  # a joined product may otherwise be split differently
        expected = model.generate(ids, disable_compile=True, **options)
        got = model.generate(ids, compile_config=config, **options)
    assert torch.equal(torch.stack(got.logits), torch.stack(expected.logits))
    (graph,) = graphs
    assert ("grouped_linear" if format == "nvfp4" else "multi_linear") in graph.code


def counts(model):
    return [
        part.num_parameters(exclude_embeddings=exclude)
        for part in (model, model.base_model)
        for exclude in (False, True)
    ]


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_number_of_parameters_stays(tmp_path, kind):
    model = small_model(kind)
    expected = counts(model)
    assert counts(bs.hf.quantize(model, "nvfp4")) == expected
    assert model.num_parameters(only_trainable=True) < expected[0]
    model.save_pretrained(tmp_path)
    assert counts(bs.hf.load(tmp_path)) == expected


def test_the_count_follows_each_copy_and_keeps_none_alive():
    model = bs.hf.quantize(small_model("llama"), "nvfp4")
    before, other = model.num_parameters(), copy.deepcopy(model)
    layer = other.model.layers[0].mlp.down_proj
    other.model.layers[0].mlp.down_proj = torch.nn.Identity()
    assert other.num_parameters() == before - layer.in_features * layer.out_features
    assert model.num_parameters() == before
    weight = weakref.ref(other.model.layers[0].mlp.up_proj)
    gc.disable()
    try:
        del other
        assert weight() is None
    finally:
        gc.enable()
