"""The backward pass, held in float64. Rounding counts as the identity, and 2^x as exact."""
