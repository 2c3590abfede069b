"""SwiGLU as an epilogue for triton_kernels, whose own is fixed to gpt-oss's. It needs Triton."""

import triton
import triton.language as tl


@triton.jit
def swiglu(sums, alpha, limit, up_offset):  # noqa: ANN001, ANN202
    gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    gate, up = tl.minimum(gate, limit), tl.clamp(up, -limit, limit)
    return gate * tl.sigmoid(alpha * gate) * (up + up_offset)
