"""DeepSeek-V4's sparse attention, its cache, and the compressors that fill it."""

from blockscale.attention._append import *  # noqa: F403
from blockscale.attention._cache import *  # noqa: F403
from blockscale.attention._sparse import *  # noqa: F403
