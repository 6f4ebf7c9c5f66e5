"""Attention, norms, RoPE and bit sampling, with the kernels that fuse them."""
