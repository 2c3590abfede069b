"""A large product on the general kernel says so once, and what to do."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys, torch, blockscale as bs
w = torch.randn(2048, 2048, device="cuda").bfloat16()
x, fp4, fp8 = w[:40], bs.quantize_nvfp4(w), bs.quantize_fp8(w, block=(32, 32))
shifted = w.new_zeros(2048, 2049)[:, 1:]
def show(*operands, backend="auto"):
    with bs.options(backend=backend):
        bs.linear(*operands)
    print("<end>", file=sys.stderr, flush=True)
show(x, bs.pack(fp4))
show(x, fp4[:64])
show(x, fp4)
show(x, fp4)
show(x, shifted)
show(bs.quantize_fp8(x), w)
show(bs.quantize_fp8(x, block=(128, 128)), fp8)
show(x, fp8, backend="portable")
"""
REMEDIES = ["", "", "Call pack", "", "aligned to 16", "unquantized", "of 1 x 128", "blocks of 128"]


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_each_cause_is_named_once(gpu):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True
    )
    for line, remedy in zip(done.stderr.split("<end>")[:-1], REMEDIES, strict=True):
        assert remedy in line
        assert ("2048 x 2048 runs on the general kernel" in line) == bool(remedy)
