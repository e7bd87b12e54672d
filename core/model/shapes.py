"""The shapes of tensors, by name."""

Shape = tuple[int, ...]


def linear_shapes(name: str, outputs: int, inputs: int, *, bias: bool) -> dict[str, Shape]:
    """Return the shapes of a linear layer's weight and of its bias, if it has one."""
    shapes: dict[str, Shape] = {f"{name}.weight": (outputs, inputs)}
    if bias:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes
