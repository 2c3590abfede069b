"""DeepSeek-V4's sparse attention, its cache, and the compressors that fill it."""

from blockscale.reference.attention._append import *  # noqa: F403
from blockscale.reference.attention._cache import *  # noqa: F403
from blockscale.reference.attention._sparse import *  # noqa: F403
