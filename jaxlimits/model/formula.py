"""Arithmetic formulas in ROOT's syntax. They are parsed into a tree, never executed."""

import ast
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp

from jaxlimits.errors import JaxlimitsError
from jaxlimits.numerics.arrays import Array

MAX_LENGTH = 4000
MAX_DEPTH = 200

# ("number", value), ("argument", position) or (operation, *operands).
Expression: TypeAlias = tuple[Any, ...]

_OPERATIONS: dict[str, tuple[int, Callable[..., Array]]] = {
    "Add": (2, operator.add),
    "Sub": (2, operator.sub),
    "Mult": (2, operator.mul),
    "Div": (2, jnp.divide),
    "Pow": (2, jnp.power),
    "USub": (1, operator.neg),
    "UAdd": (1, operator.pos),
    "pow": (2, jnp.power),
    "power": (2, jnp.power),
    "min": (2, jnp.minimum),
    "max": (2, jnp.maximum),
    "fabs": (1, jnp.abs),
    "asin": (1, jnp.arcsin),
    "acos": (1, jnp.arccos),
    "atan": (1, jnp.arctan),
}
_OPERATIONS |= {
    name: (1, getattr(jnp, name))
    for name in ("abs", "sqrt", "exp", "log", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")
}


def parse(text: str, names: Sequence[str]) -> Expression:
    """The tree of a formula whose arguments are written @0, @1, … or by name."""
    if len(text) > MAX_LENGTH:
        raise JaxlimitsError(f"a formula may have at most {MAX_LENGTH} characters")
    source = re.sub(r"@(\d+)", r"_at_\1", text).replace("TMath::", "").replace("^", "**")
    positions = {name: i for i, name in enumerate(names)}
    positions |= {f"_at_{i}": i for i in range(len(names))}

    def refuse(cause: str) -> JaxlimitsError:
        return JaxlimitsError(f"formula {text!r:.100}: {cause}")

    def convert(node: ast.AST, depth: int) -> Expression:
        if depth > MAX_DEPTH:
            raise refuse(f"it nests more than {MAX_DEPTH} operations")
        match node:
            case ast.Constant(value=int() | float() as value) if abs(value) < 1e300:
                return ("number", float(value))
            case ast.Name(id=name) if name in positions:
                return ("argument", positions[name])
            case ast.Name(id="pi") | ast.Call(func=ast.Name(id="Pi"), args=[]):
                return ("number", math.pi)
            case ast.Name(id=name):
                raise refuse(f"{name.replace('_at_', '@')} is not among its {len(names)} arguments")
            case ast.BinOp(left, op, right):
                operation, operands = type(op).__name__, [left, right]
            case ast.UnaryOp(op, operand):
                operation, operands = type(op).__name__, [operand]
            case ast.Call(func=ast.Name(id=name), args=operands, keywords=[]):
                operation = name.lower()
            case _:
                raise refuse("only arithmetic and elementary functions are supported")
        if _OPERATIONS.get(operation, (None,))[0] != len(operands):
            raise refuse(f"{operation} with {len(operands)} operands is not supported")
        return (operation, *(convert(operand, depth + 1) for operand in operands))

    if "#" in source:
        raise refuse("it is not valid arithmetic")
    try:
        return convert(ast.parse(source, mode="eval").body, 0)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise refuse("it is not valid arithmetic") from None


def evaluate(expression: Expression, arguments: Sequence[Array]) -> Array:
    operation, *operands = expression
    if operation == "number":
        return operands[0]
    if operation == "argument":
        return arguments[operands[0]]
    return _OPERATIONS[operation][1](*(evaluate(operand, arguments) for operand in operands))
