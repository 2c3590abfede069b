"""DeepSeek-V4's hyper-connections: four residual streams, collapsed and mixed around a sublayer.

Streams are bfloat16 [T, 4, D], and a sublayer's x and y are bfloat16 [T, D].
"""

from blockscale.hyper._calls import head, post, post_pre, pre

__all__ = ["head", "post", "post_pre", "pre"]
