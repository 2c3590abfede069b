"""A small expert layer, as checkpoints hold it, and what it should give."""

import dataclasses

import torch

import blockscale as bs

EXPERTS, HIDDEN, WIDTH, TOP_K, LIMIT, SCALE = 4, 128, 192, 2, 1.5, 2.5
SHARDS = ("w1", "w3", "w2")


@dataclasses.dataclass
class Layer:
    """Gate, up and down weights under the engines' names for them, each [E, N, K]."""

    weights: dict
    activation: bs.SwiGLU = dataclasses.field(default_factory=lambda: bs.SwiGLU(LIMIT))
    biases: dict = dataclasses.field(default_factory=dict)

    def output(self, x, weights, ids, scale=1.0):
        gate_up = bs.QTensor.cat([self.weights["w1"], self.weights["w3"]])
        options = {"activation": self.activation, "scale": scale, **self.biases}
        return bs.reference.moe(x, gate_up, self.weights["w2"], weights, ids, **options)

    def tensors(self, scheme):
        """Yields (expert, shard, the tensor's last name, the tensor)."""
        for shard in SHARDS:
            for expert in range(EXPERTS):
                for name, tensor in scheme(self.weights[shard][expert]).items():
                    yield expert, shard, name, tensor


def quantize(format, values):
    if format == "nvfp4":
        return bs.quantize_nvfp4(
            values, global_scale=values.float().abs().amax((-2, -1)) / (6 * 448)
        )
    return (
        bs.quantize_mxfp4(values)
        if format == "mxfp4"
        else bs.quantize_fp8(values, block=(128, 128))
    )


def random_layer(format, seed, width=WIDTH):
    """Under NVFP4, each expert's gate and up have global scales of their own."""
    torch.manual_seed(seed)
    weights = {}
    for shard, size in zip(SHARDS, (0.1, 0.3, 0.1), strict=True):
        shape = (HIDDEN, width) if shard == "w2" else (width, HIDDEN)
        weights[shard] = quantize(format, torch.randn(EXPERTS, *shape) * size)
    return Layer(weights)


def deepseek_v4(w):
    return {"weight": w.data.view(torch.int8), "weight_scale": w.scales}


def deepseek_v3(w):
    return {"weight": w.data, "weight_scale_inv": w.scales}


def modelopt(w):
    if w.format == "fp8":
        return {"weight": w.data, "weight_scale": w.scales[:, None, :, None]}
    scales = {"weight_scale_2": w.global_scale, "input_scale": torch.tensor(0.01)}
    return {"weight": w.data, "weight_scale": w.scales, **scales}


def compressed_tensors(w):
    if w.format == "fp8":
        return {"weight": w.data, "weight_scale": w.scales}
    if w.format == "mxfp4":
        return {"weight_packed": w.data, "weight_scale": w.scales.view(torch.uint8)}
    scales = {"weight_global_scale": 1 / w.global_scale[None], "input_global_scale": torch.ones(1)}
    return {"weight_packed": w.data, "weight_scale": w.scales, **scales}


def random_tokens():
    torch.manual_seed(9)
    logits = torch.randn(11, EXPERTS)
    return torch.randn(11, HIDDEN).bfloat16(), logits, *bs.route(logits, TOP_K, "softmax")


def assert_close(got, expected):
    errors = (got.double() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 1e-2, errors
