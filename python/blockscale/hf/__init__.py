"""transformers models on blockscale's kernels. transformers is imported at the first call."""

import importlib.metadata
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from blockscale.hf._limits import CALIBRATION_TOKENS

if TYPE_CHECKING:
    from transformers import PreTrainedModel

__all__ = ["load", "quantize"]

_OLDEST_TRANSFORMERS = (5, 17)


def load(
    path_or_hub_id: str | os.PathLike[str], *, input_format: str | None = None, **options: Any
) -> "PreTrainedModel":
    """Opens whatever `Checkpoint` does as a model. Quantized weights stay quantized throughout.

    `input_format` is `pack`'s. `options` are `from_pretrained`'s, such as `device_map` and `dtype`.
    """
    _require_transformers()
    from blockscale.hf._load import load_model

    model: PreTrainedModel = load_model(path_or_hub_id, input_format, options)
    return model


def quantize(
    model: "PreTrainedModel",
    format: str,
    *,
    expert_format: str | None = None,
    input_format: str | None = None,
    ignore: Sequence[str] = (),
    experts_only: bool = False,
    all_experts: bool = False,
    for_engines: bool = False,
    search: bool = False,
    calibration: str | Tensor | Sequence[int] | None = None,
    calibration_tokens: int = CALIBRATION_TOKENS,
) -> "PreTrainedModel":
    """Quantizes a model's linear and expert layers in place, to "nvfp4", "mxfp4" or "fp8".

    Experts take `expert_format` if that is given. Layers that match a pattern in `ignore` stay as
    they are, as do all but experts under `experts_only`. A model that is refused is left as it was.
    `for_engines` chooses as `blockscale quantize` does, so that vLLM and SGLang load what is saved.
    Under "fp8", experts without a gate become only what `from_pretrained` loads, unless
    `all_experts` is set.

    `search` is the FP4 quantizers'. `calibration` is a text or its token ids; it implies the
    search, and fits the weights to their inputs on up to `calibration_tokens` of them.
    """
    _require_transformers()
    from blockscale.hf._choice import Request
    from blockscale.hf._quantize import observations_of, quantize_model

    search = search or calibration is not None
    formats = (format, expert_format or format)
    request = Request(
        "hf.quantize",
        *formats,
        ignore,
        experts_only,
        search,
        for_engines=for_engines,
        all_experts=all_experts,
    )
    measure = partial(observations_of, model, calibration, calibration_tokens)
    return quantize_model(model, request, input_format, measure)


def _require_transformers() -> None:
    try:
        found = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _OLDEST_TRANSFORMERS:
        raise ImportError(
            f"this needs transformers 5.17 or later, found {found}: "
            f"{sys.executable} -m pip install accelerate 'transformers>=5.17'"
        )
