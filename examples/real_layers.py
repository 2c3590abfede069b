"""Runs a language model's linear layers in FP4, on the activations that real text gives them.

For each layer it prints the relative error against the float64 reference, which is the kernel's,
and against the unquantized layer, which is the format's. Last comes what FP8 activations add to the
MXFP4 layer, with a scale for 128 channels and with the one for 512 that `linear` gives a float x.

    python examples/real_layers.py --save layers.safetensors    # downloads the model
    python examples/real_layers.py --load layers.safetensors    # needs no network
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

import blockscale as bs

TEXT = (
    "The harbour town woke slowly in winter. Before dawn the fishing boats slipped past the "
    "breakwater, their lamps swinging, and by seven the baker had sold 140 loaves. In the school "
    "on the hill, a teacher asked why the tide comes twice a day when the Moon passes only once. "
    "One child said that the sea is pulled towards the Moon on the near side, and that the Earth "
    "is pulled away from the sea on the far side. Another wrote a short program to check it: "
    "for hour in range(25): print(hour, cos(2 * pi * hour / 12.42))"
)
QUANTIZERS: dict[str, Callable[[Tensor], bs.QTensor]] = {
    "nvfp4": bs.quantize_nvfp4,
    "mxfp4": bs.quantize_mxfp4,
}
TOLERANCE = 2e-5


def record(model: torch.nn.Module, token_ids: Tensor, blocks: list[int]) -> dict[str, Tensor]:
    """NAME.weight and NAME.input for each linear layer of those transformer blocks."""
    tensors: dict[str, Tensor] = {}

    def watch(name: str, layer: torch.nn.Linear) -> None:
        tensors[f"{name}.weight"] = layer.weight.detach()
        layer.register_forward_pre_hook(
            lambda _, inputs: tensors.update({f"{name}.input": inputs[0][0].clone()})
        )

    for block in blocks:
        prefix = f"model.layers.{block}."
        layers = [
            (n, m)
            for n, m in model.named_modules()
            if n.startswith(prefix) and isinstance(m, torch.nn.Linear)
        ]
        if not layers:
            sys.exit(f"the model has no linear layers under {prefix}")
        for name, layer in layers:
            watch(name.removeprefix("model.layers."), layer)
    with torch.no_grad():
        model(token_ids)
    return tensors


def download_and_record(name: str, blocks: list[int]) -> dict[str, Tensor]:
    import transformers

    token_ids = transformers.AutoTokenizer.from_pretrained(name)(
        TEXT, return_tensors="pt"
    ).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return record(model, token_ids, blocks)


def relative_error(got: Tensor, expected: Tensor) -> float:
    return float((got - expected).norm() / expected.norm())


def errors(x: Tensor, weight: Tensor, format: str) -> tuple[float, float]:
    """Against the reference, at prefill and decode size; and against the unquantized layer."""
    quantized = QUANTIZERS[format](weight)
    packed = bs.pack(quantized)
    whole = bs.linear(x, packed, out_dtype=torch.float32)
    one_by_one = torch.stack([bs.linear(token, packed, out_dtype=torch.float32) for token in x])
    expected = bs.reference.linear(x, quantized).expand(2, -1, -1)
    unquantized = x.double() @ weight.double().T
    return relative_error(torch.stack([whole, one_by_one]), expected), relative_error(
        whole, unquantized
    )


def fp8_input_errors(x: Tensor, weight: Tensor) -> tuple[float, ...]:
    """Against the same MXFP4 layer with x as it is."""
    quantized = bs.quantize_mxfp4(weight)
    packed = bs.pack(quantized, input_format="fp8")
    expected = bs.reference.linear(x, quantized)
    return tuple(
        relative_error(bs.linear(each, packed, out_dtype=torch.float32), expected)
        for each in (bs.quantize_fp8(x, pow2_scales=True), x)
    )


def report(tensors: dict[str, Tensor], device: torch.device) -> bool:
    """Returns whether every layer agrees with the reference."""
    names = sorted(key.removesuffix(".input") for key in tensors if key.endswith(".input"))
    if not names or any(f"{name}.weight" not in tensors for name in names):
        sys.exit("the file must hold pairs of NAME.input and NAME.weight, as --save writes them")
    print("on", torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU")
    titles = [*(f"{format} against" for format in QUANTIZERS), "fp8 x, a scale for"]
    headings = [*["reference", "unquantized"] * len(QUANTIZERS), "128", "512"]
    print(f"{'':42}" + "".join(f"{title:>24}" for title in titles))
    print(f"{'layer':24}{'M x N x K':>18}" + "".join(f"{heading:>12}" for heading in headings))
    agrees = True
    for name in names:
        x, weight = tensors[f"{name}.input"].to(device), tensors[f"{name}.weight"].to(device)
        figures = [errors(x, weight, format) for format in QUANTIZERS]
        agrees &= all(kernel < TOLERANCE for kernel, _ in figures)
        shape = " x ".join(map(str, (len(x), *weight.shape)))
        print(
            f"{name:24}{shape:>18}"
            + "".join(f"{kernel:12.1e}{total:12.3f}" for kernel, total in figures)
            + "".join(f"{error:12.6f}" for error in fp8_input_errors(x, weight))
        )
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument(
        "--blocks", type=int, nargs="+", default=[0, 29], help="which transformer blocks"
    )
    parser.add_argument("--save", type=Path, help="write the layers and their inputs to this file")
    parser.add_argument("--load", type=Path, help="read them from such a file, not from the model")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    try:
        if arguments.load:
            tensors = safetensors.torch.load_file(arguments.load)
        else:
            tensors = download_and_record(arguments.model, arguments.blocks)
        if arguments.save:
            safetensors.torch.save_file(tensors, arguments.save)
    except (OSError, safetensors.SafetensorError) as error:
        sys.exit(f"{arguments.load or arguments.model}: {error}")
    if not report(tensors, torch.device(arguments.device)):
        sys.exit(f"a layer differs from the reference by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
