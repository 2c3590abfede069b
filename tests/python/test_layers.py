"""Dependencies point one way only; docs/design.md draws them."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import blockscale as bs

ROOT = Path(__file__).parents[2]

CORE = ["blockscale/", "core/"]
CUDA_BASE = [*CORE, "cuda/ptx/", "cuda/runtime/", "wgmma_shapes.cuh"]
CUDA_COMMON = [*CUDA_BASE, "cuda/backend.h", "cuda/common/"]
# The longest matching folder decides.
MAY_INCLUDE = {
    "include": ["blockscale/"],
    "bindings": ["blockscale/", "operands.h", "tensors.h"],
    "src/core": CORE,
    "src/plan": [*CORE, "plan/"],
    "src/cpu": [*CORE, "cpu/"],
    "src/cuda": [*CORE, "cuda/", "plan/"],
    "src/cuda/ptx": CUDA_BASE,
    "src/cuda/runtime": CUDA_BASE,
    "src/cuda/common": CUDA_COMMON,
    "src/cuda/sm80": [*CUDA_COMMON, "cuda/sm80/", "plan/"],
    "src/cuda/sm90": [*CUDA_COMMON, "cuda/sm90/", "plan/"],
    "src/ops": [*CORE, "ops/", "cpu/backend.h", "cpu/layout.h", "cuda/backend.h"],
}
SOURCES = [
    path.relative_to(ROOT).as_posix()
    for folder in ("include", "src", "bindings")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".h", ".cpp", ".cu", ".cuh")
]


def test_cpp_includes_point_down():
    assert SOURCES
    for source in SOURCES:
        layer = max((folder for folder in MAY_INCLUDE if source.startswith(folder + "/")), key=len)
        for quote, name in re.findall(r'#include (["<])([^">]+)', (ROOT / source).read_text()):
            if quote == '"':
                assert name.startswith(tuple(MAY_INCLUDE[layer])), f"{source} includes {name}"
            elif name.startswith("torch"):
                assert layer == "bindings", f"{source} includes {name}"
            elif name.startswith("cuda"):
                assert layer.startswith(("src/cuda", "src/core")), f"{source} includes {name}"


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("pattern", "forbidden"),
    [
        ("_[a-z]*.py", r"blockscale\.(bench|cli|compat)"),
        ("indexer/*.py", r"blockscale\.(bench|cli|compat)"),
        ("compat/**/*.py", r"blockscale\.(bench|cli)"),
        ("reference/*.py", r"blockscale(?!\.(reference|_activation|_checks|_qtensor)\.)"),
        ("checkpoint/*.py", r"blockscale\.(_[a-z]|bench|cli|compat|hf)|transformers"),
        ("hf/*.py", r"blockscale\.(bench|cli|compat)"),
        ("bench/*.py", r"blockscale\.(_[a-z]|cli)"),
        ("cli/*.py", r"blockscale\._[a-z]"),
    ],
)
def test_python_imports_point_down(pattern, forbidden):
    paths = list((ROOT / "python" / "blockscale").glob(pattern))
    assert paths
    assert not [
        (path.name, name)
        for path in paths
        for name in imported_names(path)
        if re.match(forbidden, name)
    ]


def test_the_reference_calls_no_native_code():
    namespaces = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            namespaces.add(function.namespace)
            return function(*args, **(kwargs or {}))

    with Recorder():
        x = torch.randn(2, 64)
        bs.reference.linear(x, bs.reference.quantize_mxfp4(x), input_format="nvfp4")
        bs.reference.rmsnorm_quantize_fp8(x, None)
        bs.reference.swizzle_scales(bs.reference.rmsnorm_quantize_nvfp4(x, None)[0].scales)
    assert namespaces == {"aten"}
