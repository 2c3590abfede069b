"""Small calls that together launch every kernel in the library.

test_every_kernel.py runs them, and so does tools/sanitize.py, through this file as a script: it
needs only PyTorch. Few SMs make each block take several tiles, and so go round its rings.
"""

import argparse
import itertools
import sys
import time
import traceback
from pathlib import Path

import torch

import blockscale as bs
from support import kernel_checks as checks
from support import shared_expert, sparse, thin_experts
from support.append import add_append_calls
from support.common import FP8_BLOCKS
from support.ragged_indexer import add_ragged_calls

BF16, FP16 = torch.bfloat16, torch.float16
X_NAMES = {BF16: "bf16", FP16: "fp16", "fp8": "fp8", "nvfp4": "nvfp4"}
# As the tools name them: the formats of a weight and its input, and the type of x.
KINDS = {
    "nvfp4": (("nvfp4", "bf16"), BF16),
    "mxfp4": (("mxfp4", "bf16"), BF16),
    "mxfp4-fp8": (("mxfp4", "fp8"), "fp8"),
    "mxfp4-coarse": (("mxfp4", "fp8"), BF16),
    "fp8": (("fp8", "fp8"), "fp8"),
    "bf16": (("bf16", "bf16"), BF16),
    "fp8-rows": (("fp8-rows", "fp8"), "fp8"),
    "fp8-fine": (("fp8-fine", "fp8"), "fp8"),
    "fp8-bf16": (("fp8", "bf16"), BF16),
}
PACKED_KINDS = ["nvfp4", "mxfp4", "mxfp4-fp8"]
PORTABLE = {"backend": "portable"}

CALLS = {}


def add(name, check, /, *arguments, under=None, **keywords):
    """`under` holds the call's bs.options."""

    def call(device):
        torch.manual_seed(0)
        with bs.options(**(under or {})):
            check(device, *arguments, **keywords)

    assert name not in CALLS, name
    CALLS[name] = call


def add_tiles():
    for line in (Path(__file__).parent / "data/tile_calls.txt").read_text().splitlines():
        if line.startswith("#"):
            continue
        kind, *numbers, name = line.split()
        groups, *shape, sms, is_invariant = map(int, numbers)
        options = {"num_sms": sms or None, "batch_invariant": bool(is_invariant)}
        add(
            f"gemm-{name}",
            checks.product,
            *KINDS[kind],
            shape if groups == 1 else (groups, *shape),
            name="linear" if groups == 1 else "batched_linear",
            under=options | (PORTABLE if name.startswith("portable-") else {}),
        )


def add_other_products():
    indices = {
        "masked": ((4, 45), [45, 0, 3, 18]),
        "grouped": ((4, 150), [2, 5, 5, 100, 141]),
        "indexed": ((4, 293), [2] * 70 + [-1] * 186 + [0] * 37),
    }
    for (grouping, (leading, index)), kind in itertools.product(indices.items(), KINDS):
        arguments = checks.product, *KINDS[kind], (*leading, 136, 352)
        keywords = {"name": f"{grouping}_linear", "index": index}
        add(f"{grouping}-{kind}", *arguments, **keywords, under={"num_sms": 2})
        if kind in ("nvfp4", "fp8"):
            add(f"portable-{grouping}-{kind}", *arguments, **keywords, under=PORTABLE)
    arguments = checks.product, *KINDS["fp8"], (4, 293, 520, 352)
    for name, index in (("indexed", indices["indexed"][1]), ("padded", [0, 70, 128, 133])):
        add(f"{name}-zeros", *arguments, name=f"{name}_linear", index=index, zeros="all")
    # Full tiles load their stages in pairs, and blocks take equal shares.
    arguments = checks.product, *KINDS["fp8"], (3, 125, 248, 480)
    add("masked-full", *arguments, name="masked_linear", index=[125, 3, 70], under={"num_sms": 4})
    for kind in KINDS:
        arguments = checks.product, *KINDS[kind], (131, 133, 288)
        add(f"unstaged-{kind}", *arguments, out_dtype=torch.float32)
    conversions = [("nvfp4", FP16), ("nvfp4", "nvfp4"), ("mxfp4-fp8", FP16), ("fp8", BF16)]
    for kind, x_type in [*conversions, ("fp8", FP16)]:
        add(
            f"convert-{kind}-{X_NAMES[x_type]}",
            checks.product,
            KINDS[kind][0],
            x_type,
            (7, 72, 544),
        )
    for tokens in (13, 109):
        shape, few = (tokens, 136, 1312), {"num_sms": 1}
        add(f"fine-x-{tokens}", checks.product, ("fp8-fine", "fp8"), "fp8-fine", shape, under=few)
        add(f"fine-bf16-{tokens}", checks.product, ("fp8-fine", "bf16"), BF16, shape, under=few)
    for kind in PACKED_KINDS:
        add(f"pack-{kind}", checks.pack, KINDS[kind][0])
    add("pack-mxfp4-extreme", checks.pack, KINDS["mxfp4"][0], scale_offset=12)
    add("prenorm", checks.prenorm)


def add_portable_products():
    arguments = checks.product, *KINDS["nvfp4"], (13, 69, 2320)
    add("portable-in-parts", *arguments, out_dtype=torch.float32, under=PORTABLE)
    for tokens in (5, 70):
        shape = tokens, 69, 288
        for kind in [*PACKED_KINDS, "fp8", "bf16"]:
            arguments = checks.product, KINDS[kind][0], "fp8-fine", shape
            add(f"general-{kind}-{tokens}", *arguments, under=PORTABLE)
        add(f"general-unpacked-{tokens}", checks.product, *KINDS["nvfp4"], shape, packs=False)
    for kind, tokens in itertools.product(("mxfp4-fp8", "fp8", "fp8-bf16", "bf16"), (5, 13, 70)):
        arguments = checks.product, *KINDS[kind], (tokens, 69, 1312)
        add(f"streamed-{kind}-{tokens}", *arguments, under=PORTABLE | {"num_sms": 2})


def add_floats():
    kinds = [("fp8", 200), ("bf16", 69)]
    for tokens, dtype in itertools.product((3, 13, 17), (BF16, FP16)):
        add(f"floats-{tokens}-{X_NAMES[dtype]}", checks.products, tokens, 2064, kinds, dtype)
    for dtype in (BF16, FP16):
        arguments = checks.products, 21, 2064, [("fp8", 200), ("fp8", 70)], dtype
        add(f"floats-joined-{X_NAMES[dtype]}", *arguments)
    # One block goes round its ring.
    arguments = checks.products, 7, 1040, [("bf16", 250)]
    add("floats-unsplit", *arguments, constant_weights=True, under={"num_sms": 1})


def add_hyper():
    # Each has its own number of warps. One cluster takes all tiles.
    for width in (320, 4160, 7168):
        hints = {"constant_weights": width == 320}
        add(f"hyper-{width}", checks.hyper, 29, width, **hints, under={"num_sms": 1})
    add("hyper-portable", checks.hyper, 5, 320, under=PORTABLE)


def add_quantizers():
    # A thread holds one chunk of its row or two, or else streams it.
    rows = {"short": (3, 528), "long": (2, 16400), "streamed": (2, 32784)}
    # Aligned bfloat16 has kernels of its own.
    for dtype in (BF16, FP16):
        tag = X_NAMES[dtype]
        for format in ("mxfp4", "nvfp4"):
            add(f"quantize-{format}-{tag}", checks.quantize, f"quantize_{format}", dtype, (37, 160))
        for block in FP8_BLOCKS:
            shape = 131, 176 if dtype == BF16 else 171
            arguments = checks.quantize, "quantize_fp8", dtype, shape
            add(f"quantize-fp8-{block[0]}x{block[1]}-{tag}", *arguments, block=block)
        for length, shape in rows.items():
            arguments = checks.quantize, "quantize_nvfp4", dtype, shape
            add(f"quantize-rows-{length}-{tag}", *arguments, global_scale="row")
            for format in ("fp8", "nvfp4"):
                arguments = checks.rmsnorm, format, dtype, shape
                add(f"rmsnorm-{format}-{length}-{tag}", *arguments, has_residual=True)
    for format in ("mxfp4", "nvfp4"):
        add(f"search-{format}", checks.search, f"quantize_{format}", (37, 160))
    add("rmsnorm-persistent", checks.persistent_rmsnorm)
    for format in ("nvfp4", "fp8"):
        add(f"dequantize-{format}", checks.dequantize, format)
    add("swizzle", checks.swizzle)
    add("swizzle-experts", checks.swizzle, [0, 3, 3, 140, 150])


def add_experts():
    add("route", checks.route, "softmax")
    add("route-many", checks.route, "sigmoid", 1027)
    add("route-groups", checks.route, "sigmoid", groups=(4, 2))
    # The fused kernels have a main loop for each width of a tile.
    widths = {"narrow": [5, 0, 13, 21, 29, 40], "broad": list(range(13, 224, 16))}
    fused = {kind: KINDS[kind] for kind in [*PACKED_KINDS, "mxfp4-coarse", "fp8"]}
    for kind, formats in (fused | {"fp8-rows": (("fp8", "fp8"), BF16)}).items():
        for breadth, counts in widths.items():
            arguments = checks.masked_moe, *formats, counts
            add(f"experts-{kind}-{breadth}", *arguments, under={"num_sms": 4})
        add(f"experts-{kind}-split", checks.moe, *formats, 9, hidden=1056)
    arguments = checks.moe, *KINDS["mxfp4-coarse"], 1024
    add("experts-picking", *arguments, top_k=8, all_experts=19, under={"num_sms": 2})
    # Without a gate, the first product's stores have another shape.
    relu2 = {"biases": True, "activation": bs.ReLU2()}
    for breadth, counts in widths.items():
        add(f"experts-relu2-{breadth}", checks.masked_moe, *KINDS["nvfp4"], counts, **relu2)
    add("experts-relu2-unfused", checks.masked_moe, KINDS["fp8"][0], BF16, [3, 0, 7], **relu2)
    add("experts-unfused", checks.moe, *KINDS["fp8-bf16"], 9, biases=True)
    add("experts-portable", checks.moe, *KINDS["nvfp4"], 9, under=PORTABLE)
    for x_type in (BF16, FP16, "fp8"):
        tag, arguments = X_NAMES[x_type], (KINDS["mxfp4-fp8"][0], x_type)
        add(f"gather-masked-{tag}", checks.masked_moe, *arguments, [3, 0, 7], biases=True)
        add(f"gather-counted-{tag}", checks.moe, *arguments, 9, top_k=7, all_experts=9, biases=True)
        add(f"gather-sorted-{tag}", checks.moe, *arguments, 33, top_k=64, all_experts=128)


def add_shared_experts():
    def call(name, routed, shared, x_type, tokens, under=None, **options):
        arguments = KINDS[routed][0], KINDS[shared][0], x_type, tokens
        add(f"shared-{name}", shared_expert.kernel_call, *arguments, **options, under=under)

    for x_type in (BF16, FP16, "fp8"):
        call(f"gathered-{X_NAMES[x_type]}", "mxfp4-fp8", "fp8", x_type, 9)
        call(f"staged-{X_NAMES[x_type]}", "nvfp4", "fp8", x_type, 9, biases=True)
    call("sorted", "mxfp4-fp8", "mxfp4-fp8", BF16, 33, top_k=64)
    call("unfused", "fp8-bf16", "nvfp4", BF16, 9)
    call("combining", "mxfp4-fp8", "fp8", BF16, 500, {"num_sms": 1})


def add_thin_experts():
    def call(name, tokens, shared, under=None, **options):
        arguments = thin_experts.kernel_call, tokens, shared
        add(f"thin-experts-{name}", *arguments, **options, under=under)

    # A check of up to 8 tokens repeats its call until it has 33 rows.
    call("4", 4, "fp8", {"num_sms": 16})
    call("8", 8, "fp8", {"num_sms": 16})
    call("16", 13, "fp8", {"num_sms": 20}, hidden=640, widths=(384, 256))
    # With SMs to spare, the first product has clusters. With few, the down product has none.
    call("split", 9, "fp8", hidden=1024, widths=(128, 128), top_k=1)
    call("unsplit", 9, "mxfp4", {"num_sms": 9}, widths=(640, 128))


def add_indexer():
    add("cache-fp8", checks.key_cache, "fp8", page_padding=0)
    add("cache-mxfp4-unaligned", checks.key_cache, "mxfp4", page_padding=4)
    operands = {
        "fast": (("fp8", "fp8"), "fast"),
        "exact": (("fp8", "fp8"), "exact"),
        "mxfp4-queries": (("mxfp4", "fp8"), "exact"),
        "mxfp4": (("mxfp4", "mxfp4"), "exact"),
    }
    # A block's rings hold up to 16 pages.
    rows = {
        "paired": (24, [[2299, 2300, 2301], [0, 1, 70]]),
        "single": (56, [[2301], [0], [70]]),
        "apart": (40, [[2299, 2300, 2301], [0, 1, 70]]),
    }
    for operand, form in itertools.product(operands, rows):
        arguments = checks.paged_logits, *operands[operand], *rows[form]
        add(f"logits-{operand}-{form}", *arguments, under={"num_sms": 2})
    for format in ("fp8", "mxfp4"):
        arguments = checks.paged_logits, (format, format), "exact", *rows["paired"], 32
        add(f"logits-{format}-short-pages", *arguments, under={"num_sms": 2})
        add(f"portable-logits-{format}-short-pages", *arguments, under=PORTABLE)
        add(f"logits-{format}-unpaged", checks.logits, format, under={"num_sms": 5})
        add(f"portable-logits-{format}", checks.logits, format, under=PORTABLE)
    add("top-k", checks.top_k, [5001, 30, 0], 100)
    add("top-k-cluster", checks.top_k, [33001, 300], 100)
    add("top-k-many-rows", checks.top_k_of_many_rows)


def add_attention():
    def call(name, tokens, heads, lengths, under=None, **options):
        add(f"attention-{name}", sparse.kernel_call, tokens, heads, lengths, **options, under=under)

    few = {"batch_invariant": True, "num_sms": 1}
    for heads in (8, 16):
        call(f"narrow-{heads}", 5, heads, (70, 137), few, derived=2, fused=True)
    call("narrow-split", 2, 16, (128, 300), fused=True)
    call("wide", 3, 72, (70, 137), few, derived=2, fused=True)
    call("wide-split", 2, 24, (128, 500), page_sizes=(2, None))
    call("portable", 3, 24, (70, 37), PORTABLE | few, page_sizes=(2, None))
    call("portable-fused", 3, 8, (70, 37), PORTABLE, derived=2, fused=True)


add_tiles()
add_other_products()
add_portable_products()
add_floats()
add_hyper()
add_quantizers()
add_experts()
add_shared_experts()
add_thin_experts()
add_indexer()
add_ragged_calls(add)
add_attention()
add_append_calls(add)


def main():
    parser = argparse.ArgumentParser(description="Runs the named calls. With none, lists them all.")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    device = arguments.device
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA GPU")
    if device != "cpu" and not bs.build_info().has_cuda:
        sys.exit("blockscale was built without CUDA")
    if not arguments.names:
        print(*CALLS, sep="\n")
    bs.set_options(backend="auto", batch_invariant=False, num_sms=None)
    failures = 0
    for name in arguments.names:
        start = time.monotonic()
        try:
            CALLS[name](device)
            verdict = "passed"
        except Exception:
            traceback.print_exc()
            verdict = "failed"
            failures += 1
        # One write, so that it does not mix with a sanitizer's lines.
        print(f"{verdict} {name} {time.monotonic() - start:.2f}\n", end="", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
