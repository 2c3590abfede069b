"""kernel_calls.py gives right results, and leaves no compiled kernel out."""

import re

import pytest
import torch

import blockscale as bs
from kernel_calls import CALLS
from support.library import device_code, has_hopper_code, runs_hopper_code, section


def comparable(name):
    """Demanglers differ in their spaces, and in how they write an anonymous namespace."""
    name = re.sub(r"\(anonymous namespace\)::|<unnamed>::|_GLOBAL__N_\w*::", "", name)
    return name.replace("blockscale::", "").removeprefix("void ").replace(" ", "")


def compiled_kernels():
    """The host code registers each kernel with CUDA by its mangled name, a string constant."""
    constants = section(b".rodata")
    mangled = set(re.findall(rb"(_ZN10blockscale\w+)\0", constants))
    return [comparable(torch._C._demangle(name.decode())) for name in mangled]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_matches_the_reference(device, name):
    CALLS[name](device)


def test_the_compiled_kernels_can_be_listed():
    kernels = compiled_kernels()
    assert len(set(kernels)) == len(kernels)
    assert all(re.fullmatch(r"gpu::[\w:]+(<.*>)?\(.*\)", kernel) for kernel in kernels)
    assert ("gpu::route_kernel(RouteArguments)" in kernels) == bs.build_info().has_cuda
    # Device code has a section for each kernel, whose name shows unless that code is compressed.
    sections = set(re.findall(rb"\.nv\.constant0\.(_Z\w+)", section(b".nv_fatbin")))
    if sections:
        assert {comparable(torch._C._demangle(name.decode())) for name in sections} == set(kernels)


def test_the_library_holds_all_of_the_gpu_code_that_its_build_promises():
    """A GPU test is skipped where it finds no Hopper code, so it must never overlook any."""
    whole, ptx_only = {(True, 80), (True, 90), (False, 90)}, {(False, 80)}
    assert device_code() in ([whole, ptx_only] if bs.build_info().has_cuda else [set()])
    names = {re.split("[<(]", kernel)[0] for kernel in compiled_kernels()}
    tuned = {
        f"gpu::sm90::{name}_kernel" for name in ("gemm", "thin_gemm", "experts", "logits", "hyper")
    }
    assert names & tuned == (tuned if has_hopper_code() else set())


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_every_compiled_kernel_is_launched(gpu):
    compiled = set(compiled_kernels())
    if not runs_hopper_code():
        pytest.skip("only Hopper code on a Hopper GPU reaches every kernel")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in CALLS.values():
            call(gpu)
        torch.cuda.synchronize()
    names = {event.name for event in profile.events() if event.device_type.name == "CUDA"}
    launched = {comparable(name) for name in names if "blockscale" in name}
    assert launched, "the profiler saw no kernel; it cannot run under compute-sanitizer"
    problems = [f"never launched: {kernel}" for kernel in sorted(compiled - launched)]
    problems += [f"launched, but not listed: {kernel}" for kernel in sorted(launched - compiled)]
    assert not problems, "\n".join(problems)
