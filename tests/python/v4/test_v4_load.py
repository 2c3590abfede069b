import dataclasses
import weakref

import pytest
import torch

import blockscale as bs
from blockscale.bench import _random_v4
from blockscale.checkpoint._tensors import Tensors
from support import v4
from support.common import assert_equal
from support.v4 import IDS, SMALLEST, TWO_NOISES, errors

TWO_LAYERS = {"num_hidden_layers": 2}


def check_against_the_reference(folder, device, tokens, **options):
    """The reference reads the files for itself. Decoding follows the prompt."""
    model, ids = bs.v4.load(folder, device, **options), IDS[:1, :tokens]
    state = model.new_state(1, tokens)
    got = torch.cat([model(part, state) for part in ids.split([tokens - 2, 1, 1], 1)], 1)
    expected = bs.reference.v4.logits(ids[0], v4.reader(folder), v4.config_of(folder), **options)
    assert errors(got[0], expected).mean() < TWO_NOISES
    return model


@pytest.mark.parametrize(
    ("styles", "options", "formats"),
    [
        ({"ffn.experts": "modelopt"}, {}, ("nvfp4", "bf16")),
        ({"ffn.experts": "v4"}, {}, ("fp8", "fp8")),
        ({"wo_a": None, ".attn.": "v3"}, {"input_format": "bf16"}, ("mxfp4", "bf16")),
        ({"wo_a": "ct-channel", ".": "ct-nvfp4"}, {}, ("nvfp4", "bf16")),
    ],
    ids=["nvfp4 experts", "fp8 experts", "plain wo_a", "nvfp4 throughout"],
)
def test_formats_match_the_reference(auto_device, tmp_path, styles, options, formats):
    tensors = v4.restored(v4.tensors_of(SMALLEST), styles)
    folder = v4.write(tmp_path, SMALLEST, tensors, **TWO_LAYERS)
    down = check_against_the_reference(folder, auto_device, 20, **options).layers[0].experts.down
    assert (down.format, down.input_format) == formats


def test_pros_heads_and_schedule_match_the_reference(auto_device, tmp_path):
    """It starts with a compressor, and the official list of ratios goes on for an MTP layer."""
    sizes = dataclasses.replace(SMALLEST, heads=128, hash_layers=4, experts=6)
    drawn = _random_v4.layer_tensors(3, sizes) | _random_v4.outer_tensors(sizes)
    tensors = {name.replace("layers.3.", "layers.0."): tensor for name, tensor in drawn.items()}
    settings = {"compress_ratios": [128, 0], "routed_scaling_factor": 2.5, "index_topk": 1024}
    folder = v4.write(tmp_path, sizes, tensors, num_hidden_layers=1, **settings)
    model = check_against_the_reference(folder, auto_device, 6)
    assert [layer.ratio for layer in model.layers] == [128]


def test_layers_takes_the_first_and_needs_no_others(tmp_path):
    tensors = {k: t for k, t in v4.tensors_of(SMALLEST).items() if not k.startswith("layers.3")}
    models = (
        bs.v4.load(v4.write(tmp_path / "cut", SMALLEST, tensors), "cpu", layers=2),
        bs.v4.load(str(v4.write(tmp_path / "short", SMALLEST, **TWO_LAYERS)), device="cpu"),
    )
    assert [len(model.layers) for model in models] == [2, 2]
    assert_equal(*(model(IDS[:, :3], model.new_state(2, 3)) for model in models))


def test_what_is_read_is_dropped_before_the_next_layer(smallest, monkeypatch):
    """As on a GPU, whose copies share no memory with what was read."""
    read, to, alive, peaks = Tensors.read, torch.Tensor.to, {}, []

    def watched(*arguments):
        tensor = read(*arguments)
        storage = tensor.untyped_storage()
        alive[id(storage)] = storage.nbytes()
        weakref.finalize(storage, alive.pop, id(storage))
        peaks.append(sum(alive.values()))
        return tensor

    monkeypatch.setattr(Tensors, "read", watched)
    monkeypatch.setattr(torch.Tensor, "to", lambda *a, **options: to(*a, **options, copy=True))
    bs.v4.load(smallest, "cpu")
    tensors = v4.tensors_of(SMALLEST)
    assert max(peaks) < sum(t.nbytes for name, t in tensors.items() if name.startswith("layers.1."))


@pytest.fixture
def reads_nothing(monkeypatch):
    monkeypatch.setattr(Tensors, "read", lambda *_: pytest.fail("a weight was read"))


@pytest.mark.parametrize(
    "name",
    [
        "head.weight",
        "hc_head_scale",
        "layers.0.ffn.gate.tid2eid",
        "layers.1.ffn.gate.bias",
        "layers.2.attn.indexer.compressor.ape",
        "layers.3.attn.attn_sink",
        "layers.3.attn.wo_b.weight",
        "layers.3.ffn.experts.7.w2.weight",
    ],
)
def test_a_missing_tensor_is_named_before_any_is_read(tmp_path, reads_nothing, name):
    tensors = v4.tensors_of(SMALLEST)
    del tensors[name]
    with pytest.raises(
        ValueError, match=f"{tmp_path}.*tensor '{name}': the checkpoint has no such"
    ):
        bs.v4.load(v4.write(tmp_path, SMALLEST, tensors), "cpu")


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name))}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (changed("layers.1.attn.attn_sink", lambda t: t[:4]), r"attn_sink': must have shape \[8\]"),
        (changed("layers.1.hc_ffn_fn", lambda t: t.int()), "hc_ffn_fn': must hold floats"),
        (changed("layers.0.ffn.gate.tid2eid", lambda t: t.float()), "must hold int32 or int64"),
        (changed("layers.0.ffn.gate.tid2eid", lambda t: t + 1), "experts from 0 to 7, got 8"),
        (changed("layers.0.attn.wq_b.bias", lambda _: torch.ones(4096)), "is a bias"),
        (changed("layers.0.ffn.experts.8.w1.weight", lambda _: torch.ones(1)), "has 9 experts"),
        (lambda t: v4.restored(t, {"1.attn.wkv": None}), "wq_a.weight': must have the format of"),
        (lambda t: v4.restored(t, {"1.ffn.shared": None}), "w1.weight': must be quantized"),
        (
            changed("layers.1.attn.wo_b.scale", lambda t: torch.full(t.shape, torch.nan)),
            "wo_b.scale': scales must be finite",
        ),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, spoil, message):
    with pytest.raises(ValueError, match=f"{tmp_path}.*{message}"):
        bs.v4.load(v4.write(tmp_path, SMALLEST, spoil(v4.tensors_of(SMALLEST))), "cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "deepseek_v41"}, "this is DeepSeek-V4.1, whose layers differ"),
        ({"model_type": "\x1b[2Jllama"}, r"model_type must be 'deepseek_v4', got '\\x1b\[2Jllama'"),
        ({"vision_n_layers": 2}, "vision_n_layers must be 0, got 2"),
        ({"head_dim": 64}, "head_dim must be 512, got 64"),
        ({"compress_ratios": [0, 0, 2, 1]}, "compress_ratios must be a list with 0, 4 or 128"),
        ({"compress_ratios": [0]}, "compress_ratios must be .* each of the 4 layers"),
        ({"o_groups": 2}, "o_groups must be 1, one for each 8 heads, got 2"),
        ({"index_topk": "16"}, "index_topk must be an integer from 1 to 4096, got '16'"),
        ({"hidden_size": 96}, "hidden_size must be a multiple of 128"),
        ({"hc_eps": None}, "hc_eps must be a finite number above 0"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling must be null, or of type 'yarn'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling.factor must .* but it is missing"),
    ],
)
def test_another_model_is_refused_by_its_config(tmp_path, settings, message):
    folder = v4.write(tmp_path, SMALLEST, {"norm.weight": torch.ones(1)}, **settings)
    with pytest.raises(ValueError, match=f"config.json: {message}"):
        bs.v4.load(folder, "cpu")


def test_a_checkpoint_without_a_config_is_refused(tmp_path):
    (v4.write(tmp_path, SMALLEST, {"norm.weight": torch.ones(1)}) / "config.json").unlink()
    with pytest.raises(ValueError, match=r"needs its config\.json"):
        bs.v4.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    "option",
    [
        {"layers": 0},
        {"layers": 5},
        {"device": "meta"},
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"group": 2},
        {"all_reduce": torch.neg},
        {"input_format": "int4"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_bad_option_is_refused(smallest, reads_nothing, option):
    with pytest.raises(ValueError, match=f"v4.load: {next(iter(option))} must"):
        bs.v4.load(smallest, **option)
