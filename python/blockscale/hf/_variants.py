"""The quantized forms of one model that `eval` compares."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

import blockscale as bs
from blockscale.hf._calibration import Observations, Track, calibrate_model
from blockscale.hf._choice import Request, choose_layers
from blockscale.hf._originals import is_experts
from blockscale.hf._quantize import quantize_model


def variants(
    model: Any,
    formats: Iterable[str],
    expert_formats: Sequence[str] | None,
    search: bool,
    windows: Tensor | None,
    track: Track,
) -> Iterator[tuple[str, Any]]:
    """Each one's name, and itself. It is made when its turn comes, but the checks come first."""
    if expert_formats and not any(map(is_experts, model.modules())):
        raise ValueError(
            f"{type(model).__name__} has no experts, so --expert-format does not apply"
        )
    requests = {
        format if other == format else f"{format}, {other} experts": Request(
            "eval", format, other, for_engines=True, all_experts=True
        )
        for format in formats
        for other in expert_formats or [format]
    }
    searches = {
        name: dataclasses.replace(request, search=True)
        for name, request in requests.items()
        if any(bs.FORMATS[format].bits == 4 for format in (request.format, request.expert_format))
    }
    ways = {"searched": Observations()} if search else {}
    if (search or windows is not None) and not searches:
        raise ValueError("the search and calibration serve FP4, but only fp8 is tried")
    if windows is not None:
        layers = {
            name for each in searches.values() for name in choose_layers(model, each).searched()
        }
        ways["calibrated"] = calibrate_model(model, layers, windows, track)

    def each() -> Iterator[tuple[str, Any]]:
        for name, request in requests.items():
            yield name, _quantized(model, request, Observations())
            for way in ways if name in searches else ():
                yield f"{name}, {way}", _quantized(model, searches[name], ways[way])

    return each()


def _quantized(model: Any, request: Request, seen: Observations) -> Any:
    # The copy shares the parameters, which quantizing only drops.
    shared: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    return quantize_model(copy.deepcopy(model, shared), request, None, lambda _: seen)
