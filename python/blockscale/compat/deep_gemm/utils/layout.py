"""DeepGEMM's layouts. Our kernels take scales in any strides, but engines' own kernels may not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale.checks import bad, check_fits, check_tensor
from blockscale.compat.deep_gemm._runtime import not_offered
from blockscale.compat.deep_gemm.utils.math import align, ceil_div

_RUN_ROWS = 128


def get_tma_aligned_size(x: int, element_size: int) -> int:
    return align(x, 16 // element_size)


def get_mk_alignment_for_contiguous_layout() -> int:
    return _RUN_ROWS


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    return _RUN_ROWS


def set_mk_alignment_for_contiguous_layout(value: int) -> None:
    if value != _RUN_ROWS:
        raise not_offered("set_mk_alignment_for_contiguous_layout", f"{value}, only {_RUN_ROWS}")


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """Scales [(G,) M, columns], stored by columns that are padded to 16 bytes; `sf` if it is so."""
    name = "get_mn_major_tma_aligned_tensor"
    check_tensor(name, "sf", sf, (torch.float32,))
    if sf.dim() not in (2, 3):
        raise bad(name, "sf", "have shape [M, columns] or [G, M, columns]", sf)
    rows = get_tma_aligned_size(sf.shape[-2], sf.element_size())
    strides = (rows * sf.shape[-1], 1, rows)[-sf.dim() :]
    return sf if sf.stride() == strides else sf.new_empty_strided(sf.shape, strides).copy_(sf)


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Scales for single rows go by columns. Those for blocks of rows stay as they are."""
    name = "transform_sf_into_required_layout"
    if psum_layout is not None:
        raise not_offered(name, "psum_layout")
    if len(recipe) != (2 if is_sfa is None else 3):
        raise bad(name, "recipe", "have three numbers with is_sfa, and two without", tuple(recipe))
    rows = recipe[0 if is_sfa is None or is_sfa else 1]
    groups = () if num_groups is None else (num_groups,)
    check_tensor(name, "sf", sf, (torch.float32,))
    check_fits(name, "sf", sf, (*groups, ceil_div(mn, rows), ceil_div(k, recipe[-1])), sf.device)
    return get_mn_major_tma_aligned_tensor(sf) if rows == 1 else sf
