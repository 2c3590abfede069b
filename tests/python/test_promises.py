"""What every call promises: graphs, compilation, streams, threads and repeatable bits."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import blockscale as bs
from support.common import (
    QUANTIZE,
    assert_equal,
    assert_same_bytes,
    capture,
    randn,
    random_fp4,
    random_weight,
    scale_bytes,
    unit_fp4,
)


def every_call(x, packed, plain, alpha, experts):
    """Runs each operation, and returns plain tensors."""
    quantized = [
        bs.quantize_mxfp4(x),
        bs.quantize_nvfp4(x),
        bs.quantize_nvfp4(x, global_scale="row"),
        bs.quantize_nvfp4(x, global_scale=0.01),
        bs.quantize_nvfp4(x, global_scale=alpha),
        bs.quantize_nvfp4(x, search=True),
        bs.quantize_mxfp4(x, importance=x.flatten(0, -2)[:1].sum(0).abs()),
    ]
    weight, residual = x.new_full(x.shape[-1:], 1.5), x * 2
    fused, inv_rms = bs.rmsnorm_quantize_nvfp4(x, weight, residual=residual)
    fp8 = [
        bs.quantize_fp8(x),
        bs.quantize_fp8(x, block=(32, 32), pow2_scales=True),
        bs.rmsnorm_quantize_fp8(x, None)[0],
    ]
    scales = quantized[0].scales
    swizzled = bs.swizzle_scales(scales)
    offsets = torch.arange(4, dtype=torch.int32, device=x.device)
    out = x.new_empty((*x.shape[:-1], plain.shape[0] + 8))[..., 8:]
    return [
        *(bs.linear(q, packed) for q in [*quantized, fused]),
        *(q.dequantize() for q in [*fp8, *quantized[:2]]),
        inv_rms,
        residual,
        bs.unswizzle_scales(swizzled, *scales.shape[-2:]).view(torch.uint8),
        bs.swizzle_scales(scale_bytes(fused).flatten(0, -2), offsets),
        bs.linear(x, packed, alpha=alpha, bias=x.new_ones(plain.shape[0]), out=out),
        bs.linear(x.float(), plain, alpha=0.5),
        *(bs.linear(q, bs.quantize_fp8(plain.dequantize(), block=(128, 128))) for q in [x, *fp8]),
        *(y for w in experts for y in every_grouped_call(x.flatten(0, -2), w, offsets)),
    ]


def every_grouped_call(x, w, offsets):
    stacked = torch.stack([x, -x, x * 3])
    out = x.new_zeros((3, x.shape[0], w.shape[1]))
    return [
        bs.batched_linear(bs.quantize_fp8(stacked.transpose(0, 1)), w),
        bs.masked_linear(stacked, w, offsets[1:], expected_rows=2, out=out),
        bs.grouped_linear(x, w, offsets),
        bs.indexed_linear(x, w, offsets[2].expand(x.shape[0])),
        bs.padded_linear(x, w, offsets[1:], zeros="all"),
    ]


def operands(format, device):
    w = random_fp4(format, 192, 256, device=device)
    experts = [
        bs.pack(random_weight(each, 3, 72, 256, device=device), input_format="fastest")
        for each in (format, "fp8")
    ]
    return bs.pack(w), w, torch.tensor(0.25, device=device), experts


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("tokens", [0, 5, 300])
def test_a_graph_replays_on_new_data(gpu, format, tokens):
    x, rest = randn(tokens, 256, device=gpu), operands(format, gpu)
    graph, results = capture(lambda: every_call(x, *rest))
    every_call(randn(4096, 256, device=gpu), *rest)
    x.normal_()
    rest[2].fill_(3)
    graph.replay()
    assert_equal(results, every_call(x, *rest))


def test_no_call_synchronizes(gpu, format):
    x, rest = randn(5, 256, device=gpu), operands(format, gpu)
    expected = every_call(x, *rest)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    results = every_call(x, *rest)
    assert not torch.cuda.current_stream().query()
    assert_equal(results, expected)


FIRST_CALL = """
import threading, torch, blockscale as bs
w = bs.pack(bs.quantize_mxfp4(torch.ones(256, 4096, device="cuda")))
x = torch.ones(3, 4096, device="cuda")
graph, results = torch.cuda.CUDAGraph(), []
def first_call():
    with torch.cuda.graph(graph):
        results.append(bs.linear(bs.quantize_nvfp4(x), w))
thread = threading.Thread(target=first_call)
thread.start()
thread.join()
graph.replay()
print(results[0].unique().tolist())
"""


def test_the_first_call_can_be_captured_from_a_fresh_thread(gpu, monkeypatch):
    monkeypatch.setenv("BLOCKSCALE_BACKEND", bs.get_options().backend)
    assert subprocess.check_output([sys.executable, "-c", FIRST_CALL], text=True) == "[4096.0]\n"


def test_a_fresh_thread_uses_its_side_stream(gpu, format):
    x, rest = randn(5, 256, device=gpu), operands(format, gpu)
    expected = every_call(x * 2, *rest)
    torch.cuda.synchronize()

    def on_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            return [y.cpu() for y in every_call(x.mul_(2), *rest)]

    with ThreadPoolExecutor(1) as pool:
        assert_equal(pool.submit(on_side_stream).result(), [y.cpu() for y in expected])


def test_fresh_weights_are_seen_by_the_next_kernel(gpu):
    x = torch.ones(16, 512, dtype=torch.bfloat16, device=gpu)
    sources = [torch.full((256, 512), value, device=gpu) for value in (1.0, 2.0, 3.0)]
    graph, results = capture(
        lambda: [bs.linear(x, bs.quantize_mxfp4(sources[i % 3])) for i in range(1000)]
    )
    graph.replay()
    assert all((torch.stack(results[i::3]) == 512 * (i + 1)).all() for i in range(3))


def test_a_chain_of_calls_waits_for_each_link(gpu):
    weights = [
        bs.pack(bs.quantize_mxfp4(torch.eye(2048, device=gpu).roll(1, 0) * factor))
        for factor in (2, 0.5)
    ]
    for tokens in (1, 16, 200):
        buffers = [randn(tokens, 2048, device=gpu) for _ in range(2)]
        expected = buffers[0].roll(500, 1)
        graph, _ = capture(
            lambda b=buffers: [
                bs.linear(b[i % 2], weights[i % 2], out=b[1 - i % 2]) for i in range(500)
            ]
        )
        graph.replay()
        assert_equal(buffers[0], expected)


def test_a_graph_sees_a_refilled_weight(gpu):
    w, x = unit_fp4("mxfp4", 128, 128, gpu), torch.ones(2, 128, device=gpu)
    packed = bs.pack(w)
    graph, y = capture(lambda: bs.linear(x, packed))
    for byte in (128, 200, 3, 127):
        scale_bytes(w).fill_(byte)
        bs.pack(w, out=packed)
        graph.replay()
        assert (y == 128 * 2.0 ** (byte - 127)).all()


@pytest.mark.parametrize("input_format", [None, "fastest"])
def test_runs_repeat_while_another_stream_is_busy(device, any_format, input_format):
    x = randn(16, 8192, device=device)
    w = bs.pack(random_weight(any_format, 512, 8192, device=device), input_format=input_format)
    expected = bs.linear(x, w, out_dtype=torch.float32)
    if device == "cuda":
        with torch.cuda.stream(torch.cuda.Stream()):
            noise = randn(2048, 2048, device=device)
            for _ in range(300):
                noise @ noise
    results = [
        bs.linear(x, w, out_dtype=torch.float32) for _ in range(100 if device == "cuda" else 5)
    ]
    assert (torch.stack(results) == expected).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_batch_invariant_rows_depend_on_nothing_else(device, format, dtype):
    m, n, k = (3000, 1536, 16416) if device == "cuda" else (70, 100, 1056)
    x, w = randn(m, k, device=device), bs.pack(random_fp4(format, n, k, device=device))
    bias = randn(n, device=device)
    with bs.options(batch_invariant=True):
        expected = bs.linear(x, w, bias=bias, out_dtype=dtype)
        for count, num_sms in [
            (1, None),
            (2, 1),
            (7, None),
            (16, 5),
            (33, None),
            (129, 64),
            (600, 1000),
        ]:
            with bs.options(num_sms=num_sms):
                assert_equal(
                    bs.linear(x[3 : 3 + count], w, bias=bias, out_dtype=dtype),
                    expected[3 : 3 + count],
                )


def test_inductor_compiles_every_call_whole(auto_device):
    torch.compiler.reset()
    rest = operands("mxfp4", auto_device)
    compiled = torch.compile(every_call, fullgraph=True)
    for tokens in (5, 9, 20):
        x = randn(2, tokens, 256, device=auto_device)
        assert_equal(compiled(x, *rest), every_call(x, *rest))


def test_an_fp8_layer_compiles_whole(auto_device):
    torch.compiler.reset()
    layer = bs.Linear(random_weight("fp8", 72, 160, device=auto_device))
    x = randn(4, 160, device=auto_device)
    assert_equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_quantized_tensors_enter_and_leave_compiled_code(auto_device, format):
    torch.compiler.reset()
    x, w = randn(4, 64, device=auto_device), random_fp4(format, 64, 64, device=auto_device)
    layer = bs.Linear(w, randn(64, device=auto_device), input_format="nvfp4")

    def step(q, x):
        rebuilt = bs.QTensor(format, w.data, w.scales, 0.5)
        return QUANTIZE[format](layer(bs.linear(x, rebuilt, out=x)) + layer(q[1:2]))

    q = QUANTIZE[format](x)
    compiled_x = x.clone()
    assert_same_bytes(
        torch.compile(step, fullgraph=True, backend="aot_eager")(q, compiled_x), step(q, x)
    )
    assert_equal(compiled_x, x)


def test_tensors_on_two_devices_are_refused(gpu):
    x, w = randn(2, 64, device=gpu), random_fp4("nvfp4", 8, 64, device=gpu)
    calls = [
        lambda: bs.linear(x.cpu(), w),
        lambda: bs.linear(x, bs.pack(w.to("cpu"))),
        lambda: bs.linear(x, w, bias=torch.ones(8)),
        lambda: bs.linear(x, w, alpha=torch.ones(())),
        lambda: bs.linear(x, w, out=torch.ones(2, 8)),
        lambda: bs.grouped_linear(x, w[None], torch.arange(2)),
        lambda: bs.quantize_nvfp4(x, global_scale=torch.ones(())),
        lambda: bs.rmsnorm_quantize_fp8(x, torch.ones(64)),
        lambda: bs.rmsnorm_quantize_nvfp4(x, None, residual=x.cpu()),
        lambda: bs.swizzle_scales(w.scales, torch.zeros(2, dtype=torch.int32)),
        lambda: bs.QTensor("nvfp4", w.data, w.scales.cpu()),
        lambda: bs.pack(w, out=bs.pack(w.to("cpu"))),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="must be on"):
            call()
    foreign = bs.pack(w.to("cpu"))
    with pytest.raises(ValueError, match="was packed for cpu"):
        bs.linear(
            x, bs.PackedWeight(foreign.spec, {k: v.cuda() for k, v in foreign.tensors.items()})
        )
