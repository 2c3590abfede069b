"""The same mathematics in plain PyTorch. It calls no native code, and may synchronize.

Values and products are float64. The quantizers' rules are defined in float32, and so are these.
"""

from blockscale.reference._linear import linear
from blockscale.reference._quantize import dequantize, quantize_mxfp4, quantize_nvfp4

__all__ = ["dequantize", "linear", "quantize_mxfp4", "quantize_nvfp4"]
