"""FlashMLA's sparse calls for DeepSeek-V4, on blockscale's kernels. See docs/attention.md."""

from blockscale.compat.flash_mla._calls import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]
