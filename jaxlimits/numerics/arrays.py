"""Code that runs on NumPy values on the host, and on JAX values under a transformation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxlimits.errors import JaxlimitsError

# A Python number, a NumPy array or a JAX array: most functions here take any of them.
Array: TypeAlias = Any

T = TypeVar("T")
P = ParamSpec("P")


def traced(*values: Any) -> bool:
    """Whether any value is being traced by jit, grad or vmap, and so cannot be inspected."""
    return any(isinstance(value, jax.core.Tracer) for value in values)


def namespace(*values: Any) -> Any:
    """jax.numpy if a value is traced; otherwise NumPy, which needs no compilation."""
    return jnp if traced(*values) else np


def real(value: Any, what: str) -> Array:
    """A user's number or array as float64, left traceable if it is being traced."""
    if isinstance(value, float):
        return np.float64(value)
    if traced(value) or (isinstance(value, list | tuple) and traced(*value)):
        require_double()
        return jnp.asarray(value, dtype=float)
    try:
        array = np.asarray(value)
        if array.dtype.kind in "iuf":
            return array.astype(float)[()]
    except ValueError:
        pass
    raise JaxlimitsError(f"{what} must be a number or an array of numbers, not {value!r:.80}")


def require(condition: Array, message: str) -> None:
    """Raise unless the condition holds everywhere. Traced conditions cannot be checked."""
    if not traced(condition) and not np.all(condition):
        raise JaxlimitsError(message)


def require_double() -> None:
    """Refuse to join a caller's float32 transformation, which would round the counts."""
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise JaxlimitsError(
            "jit, grad and vmap over jaxlimits need float64: call "
            "jax.config.update('jax_enable_x64', True), or put the outermost "
            "transformation inside `with jax.enable_x64(True):`"
        )


def double_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Run a host entry point in float64 without changing the caller's JAX settings."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return wrapped


def scatter(shape: tuple[int, ...], index: Any, values: Array) -> Array:
    """An array of zeros with the values added at the index."""
    if traced(values):
        return jnp.zeros(shape).at[index].add(values)
    array = np.zeros(shape)
    np.add.at(array, index, values)
    return array


def rows(array: Array, index: Array) -> Array:
    """array[index] for indices known to be valid, which spares XLA the bounds checks."""
    if not traced(array, index):
        return array[index]
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def matmul(left: Array, right: Array) -> Array:
    """A matrix product that never drops to TF32 on a GPU."""
    if not traced(left, right):
        return left @ right
    if left.ndim == 1 and right.ndim == 2:
        dtype = jnp.result_type(left, right)
        return _weighted_sum(left.astype(dtype), right.astype(dtype))
    return jnp.matmul(left, right, precision="highest")


@jax.custom_jvp
def _weighted_sum(weights: Array, array: Array) -> Array:
    return jnp.matmul(weights, array, precision="highest")


# A product's own gradient holds a transpose, which stops XLA from vectorising all around it.
_weighted_sum.defjvps(
    lambda tangent, _, weights, array: jnp.matmul(tangent, array, precision="highest"),
    lambda tangent, _, weights, array: (weights[:, None] * tangent).sum(axis=0),
)


def total(array: Array) -> Array:
    """The sum over the first of two axes. XLA's CPU reductions are slower than a product."""
    return matmul(np.ones(array.shape[0], array.dtype), array)


def joined(trees: Sequence[T]) -> T:
    """Pytrees of the same structure, end to end along their arrays' last axis."""
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *trees)


def static(**options: Any) -> Any:
    """Mark a pytree field as structure: changing it compiles a new program."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make a frozen dataclass and a pytree. JAX rebuilds it without rerunning its checks."""
    cls = dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    leaves = [field.name for field in fields if not field.metadata.get("static")]
    structure = [field.name for field in fields if field.metadata.get("static")]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        state = node.__dict__
        return [state[name] for name in leaves], tuple(state[name] for name in structure)

    def unflatten(fixed: tuple[Any, ...], children: Any) -> T:
        node = object.__new__(cls)
        node.__dict__.update(zip(leaves + structure, (*children, *fixed), strict=True))
        return node

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


def assign(node: object, **values: Any) -> None:
    """Set fields of a frozen dataclass while it is being built."""
    node.__dict__.update(values)
