"""Lets the kernels that Inductor writes, such as norms and activations, overlap with our products.

A product starts, and loads its first weights, as soon as the kernel before it allows. Inductor's
kernels allow that only under `enable_pdl`. With it they also start early themselves, and wait only
before they read what the node just before them wrote. But some of our kernels let the next one
start before the one before has ended. So here each waits before it reads anything.
"""

from typing import Any

from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel

_OPENING = ("tl.extra.cuda.gdc_wait()", "tl.extra.cuda.gdc_launch_dependents()")


def _open_with_a_wait(kernel: Any, body: Any) -> None:
    if kernel._enable_pdl_codegen():
        rest = (line for line in body._lines if not str(line).strip().startswith(_OPENING))
        body._lines = [*_OPENING, *rest]


def overlap_compiled_kernels() -> None:
    """For all that this process compiles from now on. Without the hook, nothing overlaps."""
    if hasattr(TritonKernel, "_filter_pdl") and hasattr(TritonKernel, "_enable_pdl_codegen"):
        TritonKernel._filter_pdl = _open_with_a_wait  # type: ignore[method-assign, assignment]
        config.triton.enable_pdl = True
