"""Checks for users' own tests. Importing this loads neither torch nor JAX."""

from samesum.testing.asserts import assert_same_bits

__all__ = ["assert_same_bits"]
