"""What the engines' plug-ins do without an engine. tests/engines has the rest."""

import importlib.metadata
import sys

import pytest
import torch

import blockscale as bs
from blockscale.compat import _plugins
from blockscale.compat._engine_experts import EngineExperts, Scheme
from support.common import QUANTIZE, assert_equal, capture, randn


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_an_engine_that_does_not_fit_ends_the_process(monkeypatch, engine):
    message = f"does not fit {engine} 9.0.0: the hook {engine}.* is missing"
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "9.0.0")
    monkeypatch.setitem(sys.modules, engine, None)
    monkeypatch.setenv("BLOCKSCALE_EXPERTS", "")
    getattr(_plugins, engine)()
    monkeypatch.setenv("BLOCKSCALE_EXPERTS", "fastest")
    with pytest.raises(SystemExit, match=message):
        getattr(_plugins, engine)()


@pytest.mark.parametrize(
    ("release", "allowed", "warning"),
    [
        ("1.0.1", "", None),
        ("0.5.23+cu130", "", None),
        ("0.5.231", "", "the plug-in was tested with sglang 0.5.23 and 1.0.1, got 0.5.231"),
        ("0.5.231", "1", None),
    ],
)
def test_only_an_untested_release_gets_a_warning(monkeypatch, release, allowed, warning):
    warnings = []
    monkeypatch.setattr(importlib.metadata, "version", lambda _: release)
    monkeypatch.setattr("blockscale.compat.sglang.install", warnings.append)
    monkeypatch.setenv("BLOCKSCALE_ALLOW_UNTESTED_ENGINE", allowed)
    monkeypatch.setenv("BLOCKSCALE_UNDER_RUN", "1")
    _plugins.sglang()
    assert warnings == [warning]


def test_an_unknown_input_format_is_named(monkeypatch):
    monkeypatch.setenv("BLOCKSCALE_EXPERTS", "fp4")
    with pytest.raises(SystemExit, match="must be one of bf16, fp8, fastest, got 'fp4'"):
        _plugins.vllm()


def parameters_of(weights):
    parts = {"weight": "data", "weight_scale": "scales", "global": "global_scale"}
    return {
        f"{name}_{part}": getattr(w, field)
        for name, w in weights.items()
        for part, field in parts.items()
        if getattr(w, field) is not None
    }


@pytest.mark.parametrize("input_format", ["bf16", "fastest"])
@pytest.mark.parametrize(("hidden", "width"), [(256, 96), (64, 32)])
def test_a_reload_in_the_packed_memory_reaches_a_captured_graph(
    auto_device, format, input_format, hidden, width
):
    def random_weights():
        shapes = {"w13": (3, 2 * width, hidden), "w2": (3, hidden, width)}
        options = (
            {"global_scale": torch.rand(3, device=auto_device) / 100 + 0.002}
            if format == "nvfp4"
            else {}
        )
        return {
            name: QUANTIZE[format](randn(*shape, device=auto_device) / 8, **options)
            for name, shape in shapes.items()
        }

    layer, weights = torch.nn.Module(), random_weights()
    for name, values in parameters_of(weights).items():
        layer.register_parameter(name, torch.nn.Parameter(values.clone(), requires_grad=False))
    experts = EngineExperts(
        Scheme(format, global_scale="global" if format == "nvfp4" else None), input_format
    )
    inputs = (
        randn(5, hidden, device=auto_device),
        *bs.route(randn(5, 3, device=auto_device), 2, "softmax"),
    )
    experts.pack(layer)
    if auto_device == "cuda":
        graph, got = capture(lambda: experts.run(layer, *inputs, bs.SwiGLU()))

    experts.unpack(layer)
    with pytest.raises(RuntimeError, match="not packed"):
        experts.run(layer, *inputs, bs.SwiGLU())
    weights["w2"] = random_weights()["w2"]
    for name, values in parameters_of({"w2": weights["w2"]}).items():
        layer.get_parameter(name).data.copy_(values)
    experts.pack(layer)
    if auto_device == "cuda":
        graph.replay()
    else:
        got = experts.run(layer, *inputs, bs.SwiGLU())
    assert_equal(got, bs.Experts(*weights.values(), input_format=input_format)(*inputs))
