"""DeepSeek-V4's sparse attention, its cache, and the compressors that fill it."""

from blockscale.reference.attention._append import append
from blockscale.reference.attention._cache import gather_cache, new_cache, write_cache
from blockscale.reference.attention._sparse import derive_slots, sparse

__all__ = ["append", "derive_slots", "gather_cache", "new_cache", "sparse", "write_cache"]
