"""AdamW in optax's style, with the trainer's bits: its clipping, its decay and each of its roundings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samesum.core.errors import InputError
from samesum.core.training.recipe import CLIP_EPS, Progress, Recipe, Update
from samesum.jax_reference.ieee import mul, narrow, power_of_two, raw_bits, rounded, widen
from samesum.jax_reference.model.adamw_steps import advance, mantissas_by_exponent, stepped
from samesum.jax_reference.staging import Program

Schedule = Callable[[Array], Any]
_KEPT_BITS = 62  # of the exact sum of squares: more than float64 has, and few enough for int64


class AdamWState(NamedTuple):
    """The state of `adamw`.

    Attributes:
        count: The steps that were made, as int32.
        powers: Each beta to the power of the next step's number, as the bits of two float64 in uint32 [2 2].
        first_moments: A float32 pytree like the parameters, and sharded like them.
        second_moments: The same for the squares.
        grad_norm: The last gradient's norm before clipping, as float32. If it is NaN, that step changed nothing.
    """

    count: Array  # type: ignore[assignment]  # optax's name for it, which hides the tuple's method
    powers: Array
    first_moments: Any
    second_moments: Any
    grad_norm: Array


class Updates(NamedTuple):
    """What `apply_updates` takes. Each matrix is multiplied by `decay`, and then each parameter's step is subtracted.

    Those are two roundings, so no single term that optax could add has the same result.
    """

    steps: Any
    decay: Array


class AdamW(NamedTuple):
    """The two functions of an optimiser, as in optax: `init(params)`, and `update(grads, state, params=None)`."""

    init: Callable[[Any], AdamWState]
    update: Callable[..., tuple[Updates, AdamWState]]


def _float32_leaves(what: str, tree: Any, like: Any = None) -> list[Array]:
    """Return a pytree's arrays, or raise `InputError` unless they are float32 and have the form of `like`."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    if not leaves:
        raise InputError(f"the {what} hold no array")
    if dtypes := sorted({leaf.dtype.name for leaf in leaves} - {"float32"}):
        raise InputError(
            f"the {what} hold {dtypes[0]}, and adamw needs float32 masters; give Transformer param_dtype='float32'"
        )
    if like is None:
        return leaves
    same_shapes = [leaf.shape for leaf in leaves] == [leaf.shape for leaf in jax.tree.leaves(like)]
    structure: Any = jax.tree.structure(tree)
    if not same_shapes or structure != jax.tree.structure(like):
        raise InputError(f"the {what} differ in structure or shapes from the parameters that `init` was given")
    return leaves


def _exact_norm(grads: Sequence[Array]) -> Array:
    """Return the float64 norm from the exact sum of the fp32 squares, or NaN if one is not finite."""
    mantissas = jnp.stack([mantissas_by_exponent(narrow(mul(grad, grad), "float32")) for grad in grads]).sum(0)
    by_place = jnp.pad(mantissas[1:].at[0].add(mantissas[0]), (0, 64))  # in units of 2^-149; the carries need room

    def carry_on(carry: Array, term: Array) -> tuple[Array, Array]:
        return (carry + term) >> 1, (carry + term) & 1

    _, bits = lax.scan(carry_on, jnp.zeros((), jnp.int64), by_place)
    places = jnp.arange(len(bits))
    lowest_kept = jnp.maximum((places * bits).max() + 1 - _KEPT_BITS, 0)
    kept = jnp.where(places >= lowest_kept, bits << (places - lowest_kept).clip(0, _KEPT_BITS), 0).sum()
    # A set last bit stands for all that were dropped, so the conversion rounds as that of the whole sum would.
    is_inexact = ((places < lowest_kept) & (bits > 0)).any()
    squares = (kept | is_inexact).astype(jnp.float64) * power_of_two(lowest_kept - 149)
    return jnp.where(mantissas[-1] > 0, jnp.nan, jnp.sqrt(squares))


def _coefficients(recipe: Recipe, lr: Array, powers: Array, grad_norm: Array) -> Update:
    """Return `Update.of` for a traced learning rate, powers and norm, all in float64."""

    def quotient(a: Any, b: Array) -> Array:
        return jnp.divide(*lax.optimization_barrier((jnp.asarray(a), b)))  # or XLA would take 1 / sqrt in one step

    max_norm = recipe.max_grad_norm
    traced: dict[str, Any] = {
        "clip": 1.0 if max_norm is None else rounded(jnp.minimum(quotient(max_norm, grad_norm + CLIP_EPS), 1)),
        "correction": rounded(quotient(1.0, jnp.sqrt(1 - powers[1]))),
        "rate": rounded(quotient(lr, 1 - powers[0])),
        "decay": rounded(1 - jnp.abs(lr * recipe.weight_decay)),  # `abs` keeps the product out of an FMA
    }
    return Update.of(recipe, Progress().after_step(recipe), 0.0)._replace(**traced)


def _where(condition: Array, x: Array, y: Array) -> Array:
    """Select between float32 arrays by their bits, which keeps subnormals."""
    return lax.bitcast_convert_type(jnp.where(condition, raw_bits(x), raw_bits(y)), jnp.float32)


@partial(jax.jit, static_argnames="recipe")
def _update(
    recipe: Recipe, scheduled_lr: Array | None, grads: list[Array], state: AdamWState
) -> tuple[Updates, AdamWState]:
    """Make a step on lists of arrays. Without a `scheduled_lr`, it takes the recipe's, which is a float64."""
    arrays, structure = jax.tree.flatten((grads, scheduled_lr, state))

    def staged(*arrays: Array) -> tuple[Updates, AdamWState]:
        grads, scheduled_lr, state = jax.tree.unflatten(structure, arrays)
        wide_grads = [widen(grad) for grad in grads]
        grad_norm = _exact_norm(wide_grads)
        lr = jnp.asarray(recipe.lr) if scheduled_lr is None else widen(scheduled_lr)
        is_valid = jnp.isfinite(grad_norm) & jnp.isfinite(lr) & (lr >= 0)
        powers = lax.bitcast_convert_type(state.powers, jnp.float64)
        update = _coefficients(recipe, lr, powers, grad_norm)

        steps, first_moments, second_moments = [], [], []
        for grad, m, v in zip(wide_grads, state.first_moments, state.second_moments, strict=True):
            advanced = advance(update, grad, widen(m), widen(v))
            steps.append(narrow(jnp.where(is_valid, advanced.step, 0.0), "float32"))
            first_moments.append(_where(is_valid, narrow(advanced.first_moment, "float32"), m))
            second_moments.append(_where(is_valid, narrow(advanced.second_moment, "float32"), v))

        next_powers = lax.bitcast_convert_type(powers * np.array(recipe.betas), jnp.uint32)
        new_state = AdamWState(
            count=state.count + is_valid,
            powers=jnp.where(is_valid, next_powers, state.powers),
            first_moments=first_moments,
            second_moments=second_moments,
            grad_norm=narrow(rounded(jnp.where(is_valid, grad_norm, jnp.nan)), "float32"),
        )
        return Updates(steps, narrow(jnp.where(is_valid, update.decay, 1.0), "float32")), new_state

    # The results are the steps, the decay, the count, the powers, both moments and the norm.
    like_grads = range(len(grads))
    sharded_like = [
        *like_grads,
        None,
        None,
        None,
        *like_grads,
        *like_grads,
        None,
    ]
    return Program("adamw", staged, arrays, sharded_like=sharded_like)(*arrays)


@jax.jit
def _apply(masters: list[Array], steps: list[Array], decay: Array) -> list[Array]:
    count = len(masters)

    def staged(*arrays: Array) -> list[Array]:
        *tensors, decay = map(widen, arrays)
        pairs = zip(tensors[:count], tensors[count:], strict=True)
        return [narrow(stepped(master, decay if master.ndim > 1 else 1.0, step), "float32") for master, step in pairs]

    arrays = [*masters, *steps, decay]
    return Program("apply_updates", staged, arrays, sharded_like=range(count))(*arrays)


def _beside(leaf: Array, values: np.ndarray) -> Array:
    """Put a small array whole on the devices of a parameter, as a step returns it, or the next would compile anew."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf.sharding, jax.sharding.NamedSharding):
        return jnp.asarray(values)
    return jax.device_put(values, leaf.sharding.update(spec=jax.sharding.PartitionSpec()))


def adamw(
    lr: float | Schedule,
    *,
    betas: tuple[float, float] = Recipe.betas,
    eps: float = Recipe.eps,
    weight_decay: float = Recipe.weight_decay,
    max_grad_norm: float | None = Recipe.max_grad_norm,
) -> AdamW:
    """Return the `Trainer`'s AdamW with its clipping, for any pytree of float32 parameters on any devices.

    The options and their defaults are the `Trainer`'s. `lr` may also be a schedule, as in optax: a function from the
    count of steps so far to a float32. Only parameters of two or more dimensions decay. If the gradient's norm is not
    finite, or a scheduled rate is negative or not finite, the step changes nothing, and `state.grad_norm` is NaN.

    Give the updates to this module's `apply_updates`. Raises `InputError` for an option that is out of range, and for
    parameters or gradients that are not float32.
    """
    recipe = Recipe(
        lr=0.0 if callable(lr) else lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm
    )

    def init(params: Any) -> AdamWState:
        first, *_ = _float32_leaves("parameters", params)
        return AdamWState(
            count=_beside(first, np.zeros((), np.int32)),
            powers=_beside(first, np.array(recipe.betas, np.float64)[:, None].view(np.uint32)),
            first_moments=jax.tree.map(jnp.zeros_like, params),
            second_moments=jax.tree.map(jnp.zeros_like, params),
            grad_norm=_beside(first, np.zeros((), np.float32)),
        )

    def update(grads: Any, state: AdamWState, params: Any = None) -> tuple[Updates, AdamWState]:
        leaves = _float32_leaves("gradients", grads, like=state.first_moments)
        scheduled_lr = jnp.asarray(lr(state.count), jnp.float32) if callable(lr) else None
        if scheduled_lr is not None and scheduled_lr.ndim:
            raise InputError(f"the schedule gave shape {list(scheduled_lr.shape)}; it must give one number")
        updates, state = _update(recipe, scheduled_lr, leaves, _with_moments(state, jax.tree.leaves))
        as_tree = partial(jax.tree.unflatten, jax.tree.structure(grads))
        return updates._replace(steps=as_tree(updates.steps)), _with_moments(state, as_tree)

    return AdamW(init, update)


def _with_moments(state: AdamWState, convert: Callable[[Any], Any]) -> AdamWState:
    return state._replace(first_moments=convert(state.first_moments), second_moments=convert(state.second_moments))


def apply_updates(params: Any, updates: Updates) -> Any:
    """Return the float32 parameters after `adamw`'s updates. Raises `InputError` for any other updates."""
    if not isinstance(updates, Updates):
        raise InputError(f"updates is a {type(updates).__name__}; give adamw's, or use optax.apply_updates")
    masters = _float32_leaves("parameters", params, like=updates.steps)
    stepped_masters = _apply(masters, jax.tree.leaves(updates.steps), updates.decay)
    return jax.tree.unflatten(jax.tree.structure(params), stepped_masters)
