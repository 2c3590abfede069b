"""Host threads that call at the same time, on GPUs each with its own stream, get the same bits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import blockscale as bs
from support.common import assert_equal, randn, random_weight
from support.experts import MAIN_PAIRINGS, random_layer
from support.indexer import random_paged

THREADS = 4
ROUNDS = 10


def test_threads_that_share_weights_match_one_thread(device):
    weights = [
        bs.pack(random_weight(format, 264, 512, device=device), input_format="fastest")
        for format in ("nvfp4", "mxfp4", "fp8")
    ]
    layers = [random_layer(pairing, 8, 512, 64, device) for pairing in MAIN_PAIRINGS]

    def work(x, paged):
        routing = bs.route(x[:, :8], 2, "sqrtsoftplus")
        return [
            *(bs.linear(each, w) for w in weights for each in (x, bs.quantize_nvfp4(x))),
            *(layer.moe(x, *routing) for layer in layers),
            bs.rmsnorm_quantize_fp8(x, None)[0].dequantize(),
            bs.indexer.paged_select(*paged, 16),
        ]

    inputs = [
        (randn(1 + 23 * i, 512, device=device), random_paged([[70 + 200 * i]] * 2, 32, device))
        for i in range(THREADS)
    ]
    expected = [work(*each) for each in inputs]
    if device == "cuda":
        torch.cuda.synchronize()
    start = threading.Barrier(THREADS)

    def repeat(arguments):
        start.wait()
        if device == "cpu":
            return [work(*arguments) for _ in range(ROUNDS)]
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [work(*arguments) for _ in range(ROUNDS)]
            torch.cuda.current_stream().synchronize()
            return results

    with ThreadPoolExecutor(THREADS) as pool:
        assert_equal(list(pool.map(repeat, inputs)), [[each] * ROUNDS for each in expected])
