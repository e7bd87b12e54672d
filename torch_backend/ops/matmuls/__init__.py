"""Matmuls, and the quantisation that feeds them in FP8."""
