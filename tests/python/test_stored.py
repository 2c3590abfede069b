"""What release 0.1.0 stored opens whole, and computes the same. data/0.1.0/write.py wrote it."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import blockscale as bs

STORED = Path(__file__).parent / "data" / "0.1.0"


def load(name):
    return torch.load(STORED / name, weights_only=False)


def assert_result(got, expected):
    """Another CPU sums in another order, which can move a value that is rounded to bfloat16."""
    assert got.shape == expected.shape
    errors = (got - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.max() < 0.02


def check_module(stored):
    module = stored["module"]
    torch.testing.assert_close(module.state_dict(), stored["state"], rtol=0, atol=0)
    assert_result(module(*stored["inputs"]), stored["y"])
    empty = copy.deepcopy(module).to("meta")
    empty.load_state_dict(stored["state"], assign=True)
    assert torch.equal(empty(*stored["inputs"]), module(*stored["inputs"]))


def test_weights(any_format):
    stored = load("weights.pt")[any_format]
    for w in (stored["qtensor"], stored["packed"].unpack()):
        assert torch.equal(w.dequantize(), stored["values"])
    assert stored["spec"] == stored["packed"].spec
    rebuilt = bs.PackedWeight(stored["spec"], stored["packed"].tensors)
    assert torch.equal(rebuilt.unpack().dequantize(), stored["values"])


def test_modules_and_their_state_dicts(any_format):
    stored = load("weights.pt")[any_format]
    check_module(stored["linear"])
    check_module(stored["experts"])
    expected = stored["experts"]["module"].gate_up_proj
    assert stored["holder"].weight.spec == expected.weight.spec
    torch.testing.assert_close(stored["holder"].state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_options_functions_and_an_open_checkpoint(monkeypatch):
    monkeypatch.chdir(STORED)
    stored = pickle.loads((STORED / "others.pkl").read_bytes())
    assert (type(stored["options"]), stored["options"].num_sms) == (bs.Options, 3)
    assert stored["build_info"] == bs.BuildInfo(True, "avx2")
    assert stored["swiglu"] == bs.SwiGLU(10.0)
    assert len(stored["names"]) == 29
    assert all(value is getattr(bs, name) for name, value in stored["names"].items())
    got, expected = (
        each.experts("model.layers.0.ffn.experts").state_dict()
        for each in (stored["checkpoint"], bs.Checkpoint("quantized"))
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_pickle_opens_before_the_package_is_imported():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).__name__)"
    name = subprocess.check_output(
        [sys.executable, "-c", code], input=b"cblockscale._pack\nSpec\n."
    )
    assert name == b"Spec\n"


def test_new_pickles_name_no_further_private_path():
    """Each one that they name has to resolve for ever."""
    stored = load("weights.pt"), load("model_parts.pt"), bs.get_options(), bs.build_info()
    pickled = pickle.dumps((stored, bs.Checkpoint(STORED / "saved")), protocol=2)
    names = {name for code, name, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    assert {name for name in names if name.startswith("blockscale.")} <= {
        "blockscale._holder WeightHolder",
        "blockscale._pack Spec",
        "blockscale.checkpoint._files Files",
        "blockscale.checkpoint._tensors Tensors",
        "blockscale.hf._layers QuantizedGroupedLinear",
        "blockscale.hf._layers QuantizedLinear",
        "blockscale.hf._layers _in_type_of_input",
        "blockscale.hf._quantizer Config",
        "blockscale.hf._quantizer Quantizer",
    }


def test_the_layers_of_a_model():
    stored = load("model_parts.pt")
    check_module(stored["linear"])
    check_module(stored["grouped"])
    (hook,) = stored["hooks"]
    assert hook(None, (torch.ones(1).half(),), torch.ones(1)).dtype == torch.float16


@torch.no_grad()
def test_a_whole_model(tmp_path):
    stored = load("model_parts.pt")
    if stored["transformers"] != transformers.__version__:
        pytest.skip("transformers' own classes do not unpickle in another of its releases")
    model = load("model.pt")
    assert_result(model(stored["ids"]).logits, stored["saved"])
    model.save_pretrained(tmp_path)
    again = bs.hf.load(tmp_path, input_format="bf16")
    assert torch.equal(again(stored["ids"]).logits, model(stored["ids"]).logits)


@torch.no_grad()
@pytest.mark.parametrize("folder", ["quantized", "saved"])
def test_written_checkpoints(folder):
    stored = load("model_parts.pt")
    model = bs.hf.load(STORED / folder, input_format="bf16")
    assert_result(model(stored["ids"]).logits, stored[folder])
