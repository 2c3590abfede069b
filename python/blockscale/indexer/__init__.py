"""The sparse-attention indexer: a cache of keys, their logits, and the best of those.

logit[row, p] = sum over heads h of weights[row, h] * max(0, q[row, h] . key[p]) * key_scale[p]
"""

from blockscale.indexer._cache import (
    KEY_SIZE,
    PAGE_KEYS,
    PAGE_SIZES,
    gather_cache,
    new_cache,
    write_cache,
)
from blockscale.indexer._logits import logits, paged_logits
from blockscale.indexer._select import paged_select, select, top_k
from blockscale.indexer._slots import select_slots

__all__ = [
    "KEY_SIZE",
    "PAGE_KEYS",
    "PAGE_SIZES",
    "gather_cache",
    "logits",
    "new_cache",
    "paged_logits",
    "paged_select",
    "select",
    "select_slots",
    "top_k",
    "write_cache",
]
