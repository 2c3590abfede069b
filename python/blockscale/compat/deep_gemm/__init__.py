"""DeepGEMM's interface for Hopper, on blockscale's kernels. docs/deep-gemm.md lists the names."""

from typing import NoReturn

from blockscale.compat.deep_gemm import utils
from blockscale.compat.deep_gemm._bf16 import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    m_grouped_bf16_gemm_nn_contiguous,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
)
from blockscale.compat.deep_gemm._fp8 import (
    fp8_einsum,
    fp8_gemm_nt,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
)
from blockscale.compat.deep_gemm._logits import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
)
from blockscale.compat.deep_gemm._prenorm import tf32_hc_prenorm_gemm
from blockscale.compat.deep_gemm._runtime import (
    get_compile_mode,
    get_deterministic_algorithms,
    get_num_sms,
    set_compile_mode,
    set_num_sms,
    set_pdl,
    use_deterministic_algorithms,
)
from blockscale.compat.deep_gemm.utils import (
    align,
    ceil_div,
    ceil_to_ue8m0,
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_tensor,
    get_theoretical_mk_alignment_for_contiguous_layout,
    get_tma_aligned_size,
    per_block_cast_to_fp8,
    per_token_cast_to_fp8,
    set_mk_alignment_for_contiguous_layout,
    transform_sf_into_required_layout,
)

fp8_fp4_gemm_nt = fp8_gemm_nt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked

__all__ = [
    "align",
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "ceil_div",
    "ceil_to_ue8m0",
    "fp8_einsum",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_compile_mode",
    "get_deterministic_algorithms",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "per_block_cast_to_fp8",
    "per_token_cast_to_fp8",
    "set_compile_mode",
    "set_mk_alignment_for_contiguous_layout",
    "set_num_sms",
    "set_pdl",
    "tf32_hc_prenorm_gemm",
    "transform_sf_into_required_layout",
    "use_deterministic_algorithms",
    "utils",
]


def __getattr__(name: str) -> NoReturn:
    """Engines choose their paths by which names exist, so the others must not."""
    raise AttributeError(f"blockscale's deep_gemm does not offer {name}")
