"""Matmuls, the quantisation that feeds them in FP8, and the term that an adapter adds to them."""
