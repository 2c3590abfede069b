"""Formats, quantized tensors and packed weights."""
