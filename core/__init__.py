"""What both backends share. Imports neither torch nor JAX."""

from samesum.core.errors import InputError, RankError
from samesum.core.numerics.orders import ORDER_NAMES, Order

__all__ = ["ORDER_NAMES", "InputError", "Order", "RankError"]
