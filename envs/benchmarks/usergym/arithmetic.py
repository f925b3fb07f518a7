"""Replaces the Tau gym's calculator, which passes the policy's text to `eval`, where 9**9**9 blocks the process."""

import ast
import operator
from collections.abc import Callable
from typing import Any

OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculate(data: Any, expression: str) -> str:
    """Evaluates an expression in floats, so that each operation is quick. The unused `data` is tau-bench's database."""
    if not set(expression) <= set("0123456789+-*/(). "):
        return "Error: only numbers, brackets and + - * / may be used."
    try:
        return str(round(_value(ast.parse(expression.strip(), mode="eval").body), 2))
    except (ArithmeticError, SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return "Error: the expression has no value."


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(int(number) | float(number)):
            return float(number)
        case ast.UnaryOp(sign, operand):
            return OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, operation, right):
            return OPERATORS[type(operation)](_value(left), _value(right))
    raise ValueError
