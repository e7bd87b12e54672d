"""Ops that take each token's row alone."""
