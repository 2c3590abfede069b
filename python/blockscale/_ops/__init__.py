"""Products, experts, routing, quantizers and swizzles, and the modules that hold their weights."""
