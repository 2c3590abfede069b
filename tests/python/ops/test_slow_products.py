"""A large product on the general kernel says so once, and what to do."""

import subprocess
import sys

import pytest

PROGRAM = """
import warnings, torch, blockscale as bs
w = torch.randn(2048, 2048, device="cuda").bfloat16()
x, fp4, fp8 = w[:40], bs.quantize_nvfp4(w), bs.quantize_fp8(w, block=(32, 32))
shifted = w.new_zeros(2048, 2049)[:, 1:]
def show(*operands, backend="auto"):
    with warnings.catch_warnings(record=True) as caught, bs.options(backend=backend):
        warnings.simplefilter("always")
        bs.linear(*operands)
    print(*(each.message for each in caught))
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
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).splitlines()
    for line, remedy in zip(lines, REMEDIES, strict=True):
        assert remedy in line
        assert ("2048 x 2048 runs on the general kernel" in line) == bool(remedy)
