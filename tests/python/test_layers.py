"""Dependencies point one way only; docs/design.md draws them."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import blockscale as bs

ROOT = Path(__file__).parents[2]

CORE = ["blockscale/", "core/"]
CUDA_BASE = [*CORE, "cuda/ptx/", "cuda/runtime/", "wgmma_shapes.cuh", "wgmma_transposed_shapes.cuh"]
CUDA_SHARED = [*CUDA_BASE, "cuda/device/"]
MAY_INCLUDE = {
    "include/blockscale": ["blockscale/"],
    "bindings": ["blockscale/", "attention_cache.h", "operands.h", "route.h", "tensors.h"],
    "src/ops": [*CORE, "ops/"],
    "src/cpu": [*CORE, "cpu/"],
    "src/cuda/sm90": [*CUDA_SHARED, "cuda/sm90/"],
    "src/cuda/device": CUDA_SHARED,
    "src/cuda/ptx": CUDA_BASE,
    "src/cuda/runtime": CUDA_BASE,
    "src/plan": [*CORE, "plan/"],
    "src/core": CORE,
}
SOURCES = [
    path.relative_to(ROOT).as_posix()
    for folder in ("include", "src", "bindings")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".h", ".cpp", ".cu", ".cuh")
]


def may_include(source, name):
    for folder, allowed in MAY_INCLUDE.items():
        if source.startswith(f"{folder}/"):
            return name.startswith(tuple(allowed))
    # Any other folder of src/cuda is a family. It has no part in another, nor have sm80 and sm90.
    place = re.fullmatch(r"src/(cuda/\w+/)(sm80/|sm90/)?[\w.]+", source)
    assert place, f"{source} is in no layer"
    family, generation = place.groups()
    if name.startswith(family):
        return (
            generation is None
            or name.removeprefix(family).startswith(generation)
            or name.count("/") == 2
        )
    if name.startswith(("cuda/sm90/", "cuda/ptx/sm90")):
        return generation == "sm90/"
    return name.startswith((*CUDA_SHARED, "plan/"))


def test_cpp_includes_point_down():
    assert all(any(source.startswith(folder) for source in SOURCES) for folder in MAY_INCLUDE)
    for source in SOURCES:
        for quote, name in re.findall(r'#include (["<])([^">]+)', (ROOT / source).read_text()):
            if quote == '"':
                assert may_include(source, name), f"{source} includes {name}"
            elif name.startswith("torch"):
                assert source.startswith("bindings/"), f"{source} includes {name}"
            elif name.startswith(("cuda", "cub/")):
                assert source.startswith(("src/cuda/", "src/core/")), f"{source} includes {name}"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("src/cuda/moe/sm90/kernel.cuh", "cuda/gemm/sm90/config.cuh"),
        ("src/cuda/gemm/sm80/packed.cu", "cuda/gemm/sm90/config.cuh"),
        ("src/cuda/gemm/sm80/packed.cu", "cuda/sm90/ring.cuh"),
        ("src/cuda/sm90/ring.cuh", "cuda/gemm/gemm.h"),
        ("src/core/gemm/linear.h", "plan/tiles.h"),
        ("src/ops/linear.cpp", "cpu/kernels.h"),
    ],
)
def test_an_include_that_points_up_or_across_is_seen(source, name):
    assert not may_include(source, name)


PACKAGE = ROOT / "python" / "blockscale"
# What the modules of each part may import from the package. "public" is any path without a
# private name in it, outside the parts of ABOVE_THE_CORE.
BASE = ["_checks", "_native", "_tensors"]
ABOVE_THE_CORE = ("bench", "cli", "compat")
MAY_IMPORT = {
    "__init__": [*BASE, "_ops", "_options", "_old_paths", "public"],
    "__main__": ["cli"],
    "_checks": [],
    "_native": [],
    "_old_paths": ["_ops", "_tensors"],
    "_options": ["_checks", "_native"],
    "_tensors": BASE,
    "_ops": [*BASE, "_options"],
    "checks": ["_checks"],
    "distributed": [*BASE, "_ops"],
    "hyper": [*BASE, "_ops"],
    "attention": [*BASE, "_ops", "indexer"],
    "indexer": [*BASE, "_ops"],
    "reference": [
        "_checks",
        "_ops.activation",
        "_ops.router",
        "_tensors.formats",
        "_tensors.matrices",
        "_tensors.qtensor",
    ],
    "checkpoint": ["public"],
    "hf": ["public", "checkpoint"],
    "v4": ["public", "checkpoint"],
    "compat": ["public"],
    "bench": ["public", "compat", "v4"],
    "cli": ["public", "bench", "checkpoint", "compat", "hf"],
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def may_import(part, name):
    """`name` is a path within the package, and empty for the package itself."""
    is_public = "._" not in f".{name}" and not name.startswith(ABOVE_THE_CORE)
    return any(
        is_public if allowed == "public" else f"{name}.".startswith(f"{allowed}.")
        for allowed in (part, *MAY_IMPORT[part])
    )


def test_python_imports_point_down():
    parts = set()
    for path in PACKAGE.rglob("*.py"):
        inside = path.relative_to(PACKAGE)
        parts.add(part := inside.parts[0].removesuffix(".py"))
        for name in imported_names(path):
            package, _, rest = name.partition(".")
            if package == "blockscale":
                assert may_import(part, rest), f"{inside} imports {name}"
                assert part != "checkpoint" or not rest.startswith("hf"), f"{inside} imports {name}"
            elif package == "transformers":
                assert part in ("hf", "cli"), f"{inside} imports {name}"
    assert parts == set(MAY_IMPORT)


def test_python_modules_form_no_cycle():
    """Imports inside functions count too. A package's __init__ only gathers names."""
    paths = [path for path in PACKAGE.rglob("*.py") if path.stem != "__init__"]
    modules = {".".join(p.relative_to(PACKAGE.parent).with_suffix("").parts): p for p in paths}
    graph = {
        module: {m for name in imported_names(path) for m in (name, name.rpartition(".")[0])}
        & modules.keys()
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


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
