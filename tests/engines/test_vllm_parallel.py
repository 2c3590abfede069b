"""A hash layer of vLLM's own DeepSeek-V4, with its shared expert, on two processes."""

# ruff: noqa: I001
from vllm_support import DEVICE, engine_config, worker
from tiny_models import write_v4

import os
from unittest import mock

import torch
import torch.multiprocessing
from safetensors.torch import load_file
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht
from vllm.model_executor.model_loader import get_model

import blockscale as bs

HIDDEN, EXPERTS, TOKENS = 2048, 8, (5, 3)
_DP = {"data_parallel_size": 2}
_EP = {"enable_expert_parallel": True}
# Each with the class that must exchange its tokens.
LAYOUTS = [
    ({"tensor_parallel_size": 2}, "NoDPEP"),
    ({"tensor_parallel_size": 2} | _EP, "NoDPEP"),
    (_DP, "NaiveDPEP"),
    (_DP | _EP, "NaiveDPEP"),
    (_DP | _EP | {"all2all_backend": "deepep_high_throughput"}, "DeepEPHT"),
    (_DP | _EP | {"all2all_backend": "deepep_low_latency"}, "DeepEPLL"),
]


def expected_output(folder, x, ids):
    """Without any rounding."""
    t = load_file(folder / "model-00001.safetensors", str(DEVICE))

    def expert(name, format, block=None):
        gate, up, down = (
            bs.QTensor(format, t[f"{name}.{w}.weight"], t[f"{name}.{w}.scale"], None, block)
            for w in ("w1", "w3", "w2")
        )
        gate, up = (x.double() @ w.dequantize(torch.float64).T for w in (gate, up))
        h = torch.nn.functional.silu(gate.clamp(max=10)) * up.clamp(-10, 10)
        return h @ down.dequantize(torch.float64).T

    chosen = t["layers.0.ffn.gate.tid2eid"][ids]
    logits = x.double() @ t["layers.0.ffn.gate.weight"].double().T
    scores = torch.nn.functional.softplus(logits).sqrt().gather(1, chosen)
    weights = torch.zeros_like(logits).scatter(1, chosen, 1.5 * scores / scores.sum(1, True))
    routed = sum(
        weights[:, e, None] * expert(f"layers.0.ffn.experts.{e}", "mxfp4") for e in range(EXPERTS)
    )
    return routed, expert("layers.0.ffn.shared_experts", "fp8", (128, 128))


def quantize_input(x, scale, quant_dtype, **_):
    q = bs.quantize_fp8(x)
    return q.data, q.scales


def check_layout(rank, folder, store, arguments, exchange):
    config = engine_config(folder, max_num_batched_tokens=16, max_num_seqs=8, **arguments)
    parallel = config.parallel_config
    sender = rank if parallel.data_parallel_size > 1 else 0
    parallel.data_parallel_rank = parallel.data_parallel_index = sender
    with worker(config, rank, store):
        ffn = get_model(vllm_config=config).model.layers[0].ffn
        kernel = ffn.experts.routed_experts.quant_method.moe_kernel
        assert type(kernel.fused_experts).__name__.startswith("Blockscale")
        assert exchange in type(kernel.prepare_finalize).__name__
        torch.manual_seed(sender)
        x, ids = torch.randn(TOKENS[sender], HIDDEN), torch.randint(512, (TOKENS[sender],))
        counts = torch.tensor(TOKENS, device="cpu") if parallel.data_parallel_size > 1 else None
        if not x.is_cuda:
            ffn.gate.forward = lambda x: (x.float() @ ffn.gate.weight.float().T, None)
        with set_forward_context(None, config, len(x), counts):
            got = ffn(x.clone(), ids)
        routed, shared = expected_output(folder, x, ids)
    # FP8 activations give 0.04 to 0.05 here, and one wrong expert among six about 0.3.
    errors = (got - routed - shared).norm(dim=1) / (routed + shared).norm(dim=1)
    assert errors.max() < 0.07, (arguments, errors)
    share = ((got - shared) * routed).sum() / routed.square().sum()
    assert abs(share - 1) < 0.01, (arguments, share)


def run_rank(rank, folder):
    os.environ["BLOCKSCALE_V4"] = "kernels"
    with mock.patch.object(deepep_ht, "moe_kernel_quantize_input", quantize_input):
        for number, layout in enumerate(LAYOUTS):
            check_layout(rank, folder / "model", folder / f"store{number}", *layout)


def test_data_tensor_and_expert_parallelism_route_by_each_tokens_id(tmp_path):
    write_v4(tmp_path / "model", layers=1, hidden=HIDDEN, width=256, experts=EXPERTS)
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
