"""Quantizes a weight to FP4 for the inputs that calibration has seen."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import blockscale as bs

_STEPS = 4  # more gain little
_LEAST_VARIANCE = 1e-4


class Inputs(NamedTuple):
    """For each column, in units in which the mean square of all columns is about 1."""

    means: Tensor
    squares: Tensor


def quantize_for(
    inputs: Inputs, weight: Tensor, amax: float, block: int, quantize: Callable[..., "bs.QTensor"]
) -> "bs.QTensor":
    """Errors along the inputs' mean add up to a bias in each output, which the search cannot see.

    So blocks are quantized in steps, and each step first moves its weights to cancel its share of
    the bias so far. That is the least-squares move if columns vary independently about their means.
    Blocks with large means go first: nothing cancels the last step's errors.
    """
    means, squares = (part.to(weight.device).double().view(-1, block) for part in inputs)
    leverage = means / (squares - means.square()).clamp(min=_LEAST_VARIANCE)
    reach = (means * leverage).sum(1)
    order = reach.argsort(descending=True, stable=True)
    blocks, bias = weight.unflatten(1, (-1, block)), means.new_zeros(len(weight))
    steps, parts = order.chunk(_STEPS), []
    for number, step in enumerate(steps):
        values = blocks[:, step].flatten(1).float()
        shares = leverage[step].flatten() / (1 + reach[torch.cat(steps[number:])].sum())
        moved = values.addr(bias.float(), shares.float(), alpha=-1).clamp_(-amax, amax)
        parts.append(quantize(moved, importance=squares[step].flatten().float()))
        bias += (parts[-1].dequantize() - values).double() @ means[step].flatten()
    data, scales = (
        torch.cat([t.view(torch.uint8) for t in tensors], 1)
        .unflatten(1, (len(order), -1))[:, order.argsort()]
        .flatten(1)
        for tensors in ([part.data for part in parts], [part.scales for part in parts])
    )
    return bs.QTensor(parts[0].format, data, scales, parts[0].global_scale)
