"""`Checkpoint.experts` gives the model's own activation, or names why it cannot."""

import pytest
import torch

import blockscale as bs
from support.checkpoints import save, stored_experts, stored_stack

LAYER = "layers.3.ffn.experts"
ADDS_ONE = bs.SwiGLU(7.0, 1.702, 1.0)


def checkpoint(folder, config, **extra):
    return bs.Checkpoint(
        save(folder, stored_experts("v4-experts", LAYER, 2, 32, 32)[0] | extra, config)
    )


@pytest.mark.parametrize(
    ("config", "extra", "limit"),
    [
        (None, "other", None),
        (None, "layers.3.hc_ffn_fn", 10),
        ({"model_type": "deepseek_v4"}, "other", 10),
        ({"model_type": "deepseek_v4", "swiglu_limit": 0}, "other", None),
        ({"text_config": {"swiglu_limit": 5.0}}, "other", 5),
    ],
)
def test_the_limit_comes_from_the_config_or_the_model(tmp_path, config, extra, limit):
    tensors = stored_experts("v4-experts", LAYER, 1, 32, 32)[0] | {extra: torch.ones(1)}
    experts = bs.Checkpoint(save(tmp_path, tensors, config)).experts("layers.3.ffn")
    assert experts.activation == bs.SwiGLU(limit)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {
                "model_type": "minimax_m3_vl",
                "text_config": {"swiglu_alpha": 1.702, "swiglu_limit": 7},
            },
            ADDS_ONE,
        ),
        ({"hidden_act": "swigluoai", "swiglu_alpha": 1.702, "swiglu_limit": 7}, ADDS_ONE),
        (
            {"model_type": "gpt_oss", "hidden_act": "silu", "swiglu_limit": 5},
            bs.SwiGLU(5, 1.702, 1),
        ),
        (
            {
                "expert_swiglu_limit_list": [4, 4, 4, 0, 4],
                "share_expert_swiglu_limit_list": [5] * 5,
            },
            bs.SwiGLU(),
        ),
        ({"swiglu_limit": {"__float__": "Infinity"}}, bs.SwiGLU()),
        ({"hidden_act": "gelu"}, bs.GeGLU("none")),
        ({"text_config": {"hidden_activation": "gelu_pytorch_tanh"}}, bs.GeGLU()),
        ({"model_type": "gemma4", "text_config": {"model_type": "gemma4_text"}}, bs.GeGLU()),
        ({"projector_hidden_act": "gelu", "vision_config": {"hidden_act": "gelu"}}, bs.SwiGLU()),
    ],
)
def test_other_models_activations(tmp_path, config, expected):
    assert checkpoint(tmp_path, config).experts(LAYER).activation == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"hidden_act": "relu"}, "hidden_act must be silu, .* got 'relu'"),
        ({"text_config": {"mlp_hidden_act": "quick_gelu"}}, "mlp_hidden_act must be silu"),
        ({"hidden_act": "gelu", "moe_act": "silu"}, "hidden_act is 'gelu' and moe_act is 'silu'"),
        ({"hidden_act": "gelu", "text_config": {}}, "hidden_act is 'gelu' and the language model"),
        ({"hidden_act": "gelu", "swiglu_limit": 7}, "it names the activation GeGLU.* mean SwiGLU"),
        ({"hidden_act": "gelu", "model_type": "gpt_oss"}, "it names the activation GeGLU"),
        ({"ffn_act_fn": {"name": "gelu"}}, "ffn_act_fn must be silu"),
        ({"swiglu_alpha": 1.702, "swiglu_limit": 7}, "swiglu_alpha is 1.702, but nothing says"),
        ({"expert_swiglu_limit_list": [0, 0, 0, 4]}, "expert_swiglu_limit_list limits .* after"),
        ({"swiglu_limits": [None, None, None, 7]}, "swiglu_limits limits .* after"),
        ({"mlp_gate_softcap": 4.0}, "mlp_gate_softcap = 4.0 changes the activation"),
        ({"swiglu_beta": 1.0}, "swiglu_beta = 1.0 changes the activation"),
        ({"swiglu_limit": "10"}, "swiglu_limit .* got '10'"),
        ({"model_type": "muse_spark"}, "the experts of muse_spark are no plain"),
    ],
)
def test_an_unclear_activation_is_refused_unless_one_is_given(tmp_path, config, cause):
    with pytest.raises(ValueError, match=rf"config\.json: {cause}"):
        checkpoint(tmp_path, config).experts(LAYER)
    assert bs.Checkpoint(tmp_path).experts(LAYER, activation=ADDS_ONE).activation == ADDS_ONE


@pytest.mark.parametrize("config", [{"mlp_hidden_act": "relu2"}, {"model_type": "nemotron_h"}])
def test_experts_without_a_gate_take_relu2_and_no_other(tmp_path, config):
    tensors = stored_experts("modelopt", LAYER, 2, 32, 32, ("gate_proj", "up_proj", "down_proj"))[0]
    held = {name: tensor for name, tensor in tensors.items() if "gate" not in name}
    opened = bs.Checkpoint(save(tmp_path, held, config))
    experts = opened.experts(LAYER, experts=range(1, 2))
    assert experts.activation == bs.ReLU2()
    expected = opened.weight(f"{LAYER}.1.up_proj").dequantize()
    assert torch.equal(experts.gate_up.unpack().dequantize()[0], expected)
    with pytest.raises(ValueError, match=r"no gate, only up_proj and down_proj, but GeGLU"):
        opened.experts(LAYER, activation=bs.GeGLU())
    with pytest.raises(ValueError, match="activation must be a SwiGLU, a GeGLU or a ReLU2"):
        opened.experts(LAYER, activation="relu2")


def test_experts_that_are_more_or_less_than_their_activation_needs_are_refused(tmp_path):
    names = ("gate_proj", "up_proj", "down_proj")
    tensors = stored_experts("modelopt", LAYER, 2, 32, 32, names)[0]
    stacks = stored_stack(f"{LAYER}.gate_up_proj", torch.ones(2, 64, 32))[0]
    rotated = {"quantization_config": {"transform_config": {"apply": [{"location": "input"}]}}}
    for number, (held, config, cause) in enumerate(
        [
            ({k: t for k, t in tensors.items() if "gate" not in k}, None, "experts have no gate"),
            (tensors | {f"{LAYER}.1.norm.weight": torch.ones(32)}, None, r"1\.norm': is part of"),
            (tensors, {"mlp_hidden_act": "relu2"}, "experts have a gate, but ReLU2"),
            (tensors, rotated, "transforms of activations"),
            (stacks, {"model_type": "llama4"}, "gpt-oss's layout"),
        ]
    ):
        with pytest.raises(ValueError, match=cause):
            bs.Checkpoint(save(tmp_path / str(number), held, config)).experts(LAYER)
