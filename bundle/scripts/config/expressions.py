"""Compute a config's `$` expressions.

A config may have been downloaded, so by default an expression is interpreted here, and can only build a value from
literals, references, paths and dtype names. It runs as Python only if the user trusts the file.
"""

import ast
import importlib
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from ..common.errors import InputError

REFERENCE = re.compile(r"@(\w+(?:(?:#|::)\w+)*)")
"""MONAI's notation for another key's value: `@key`, or `@section#key`."""

_MODULES = {"monai": "monai", "torch": "torch", "np": "numpy", "numpy": "numpy", "os": "os"}
_DTYPE = re.compile(r"(torch|np|numpy)\.(bool_?|u?int(8|16|32|64)?|b?float(16|32|64)?|half|double|short|long)")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (str, int, float, list, tuple)},
    **{f"os.path.{name}": getattr(os.path, name) for name in ("join", "dirname", "basename", "abspath", "expanduser")},
    "Path": Path,
    "pathlib.Path": Path,
}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
}
_MAX_LENGTH = 4096
_MAX_REPEATS = 8


class UntrustedError(InputError):
    """A config asks for something that only a trusted one may do."""

    def __init__(self, action: str) -> None:
        super().__init__(
            f"{action} A config may come from anyone, so it cannot run code by default. If you have read it and "
            "trust it, add --set trust_config=true, or trust_config=True in Python."
        )


def evaluate(key: str, expression: str, references: Mapping[str, Any], imports: Sequence[str], *, trusted: bool) -> Any:
    """Return the value of `$expression`, which the config gives for `key`.

    `references` has the value of each `@key` in it. `imports` are statements to run first, if the config is trusted.
    """
    names = {reference: f"_reference_{number}" for number, reference in enumerate(references)}
    code = REFERENCE.sub(lambda match: names[match[1]], expression[1:]).strip()
    scope = {names[reference]: value for reference, value in references.items()}
    hint = "In a config file, text that starts with $ is a Python expression; write a path that starts with $ as ./$..."
    try:
        if trusted:
            return _run(code, scope, imports)
        return _interpret(ast.parse(code, mode="eval").body, scope)
    except _NeedsTrust:
        raise UntrustedError(
            f"{key} is {expression}, which needs more than literals, references, joined paths and dtype names. {hint}"
        ) from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"Cannot compute {key}: {expression} fails with {cause}. {hint}") from error


def check_imports(statements: Sequence[Any]) -> None:
    """Refuse an untrusted config's `imports` if they hold more than imports. Plain ones are just never run."""
    for statement in statements:
        if not re.fullmatch(r"\$?(from [\w.]+ )?import [\w., ]+", str(statement).strip()):
            raise UntrustedError(f"imports holds {statement}, which is not a plain import.")


def _run(code: str, scope: dict[str, Any], imports: Sequence[str]) -> Any:
    """Run a trusted expression as Python, with the modules that MONAI provides."""
    for name in _MODULES.keys() & re.findall(r"(\w+)\.", code):
        scope[name] = importlib.import_module(_MODULES[name])
    for statement in imports:
        exec(statement.removeprefix("$"), scope)
    return eval(code, scope)


class _NeedsTrust(Exception):
    """An expression uses a part of Python that is not interpreted here."""


def _interpret(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """Compute an expression's value from its syntax tree."""

    def value(child: ast.AST) -> Any:
        result = _interpret(child, scope)
        if len(repr(result)) > _MAX_LENGTH:
            raise ValueError("the value is too long")
        return result

    match node:
        case ast.Constant(constant):
            return constant
        case ast.Name(name) if name in scope:
            return scope[name]
        case ast.List(items):
            return [value(item) for item in items]
        case ast.Tuple(items):
            return tuple(value(item) for item in items)
        case ast.Subscript(container, index):
            return value(container)[value(index)]
        case ast.JoinedStr(parts):
            return "".join(str(value(part)) for part in parts)
        case ast.FormattedValue(inner, format_spec=None):
            return value(inner)
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            operands = value(left), value(right)
            if isinstance(sign, ast.Mult):
                _check_product(operands)
            return _OPERATORS[type(sign)](*operands)
        case ast.Call(function, arguments, keywords=[]) if ast.unparse(function) in _FUNCTIONS:
            return _FUNCTIONS[ast.unparse(function)](*map(value, arguments))
        case ast.BinOp(ast.Constant(str(template)), ast.Mod(), right) if "%" not in template.replace("%s", ""):
            return template % value(right)
        case ast.Call(ast.Attribute(ast.Constant(str(template)), "format"), arguments, keywords=[]):
            if "{" not in template.replace("{}", ""):  # Other fields can reach attributes, or ask for any width.
                return template.format(*map(value, arguments))
        case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [parts], keywords=[]):
            return separator.join(value(parts))
        case ast.Attribute(ast.Name(module), name) if _DTYPE.fullmatch(f"{module}.{name}"):
            return getattr(importlib.import_module(_MODULES[module]), name)
    raise _NeedsTrust


def _check_product(factors: tuple[Any, Any]) -> None:
    """Refuse to repeat a text or list often enough to fill the memory. `[1.5] * 3` is fine."""
    is_repetition = any(isinstance(factor, Sized) for factor in factors)
    if is_repetition and any(isinstance(factor, int) and factor > _MAX_REPEATS for factor in factors):
        raise ValueError("the value is too long")
