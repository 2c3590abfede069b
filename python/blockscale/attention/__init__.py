"""DeepSeek-V4's sparse attention, its cache, and the compressors that fill it."""

from blockscale.attention._append import Compressor, Window, append, new_state
from blockscale.attention._cache import gather_cache, new_cache, write_cache
from blockscale.attention._sparse import sparse

__all__ = [
    "Compressor",
    "Window",
    "append",
    "gather_cache",
    "new_cache",
    "new_state",
    "sparse",
    "write_cache",
]
