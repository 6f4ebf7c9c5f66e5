"""Tensor operations with no model in them."""
