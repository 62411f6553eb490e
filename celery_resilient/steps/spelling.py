"""How a call is written in its key. Keys are stored, so a change here strands the jobs that are under way.

Nothing here uses `ast.unparse` or `ast.dump`, whose output differs between versions of Python. Names,
numbers and short words are shown. Whatever else a call holds may be a secret, and only adds to a digest.
"""

import ast
import re
from itertools import groupby

from celery_resilient.core.text import digest
from celery_resilient.steps.calls import Spelling

_SHORT_WORD = re.compile(r"[A-Za-z_.-]{0,15}")
_LARGEST_SHOWN = 10**8
_HIDDEN = "..."
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_TIME_UNITS = frozenset(("weeks", "days", "hours", "minutes", "seconds", "milliseconds"))


def _key(function: str, callee: str, subject: ast.expr) -> str:
    if isinstance(subject, ast.Lambda) and not any(ast.iter_child_nodes(subject.args)):
        subject = subject.body
    shown = _shown(subject)
    text = f"{function}: {callee} {shown}"
    return f"{text} #{digest(_structure(subject))[:12]}" if _HIDDEN in shown else text


def _shown(node: ast.AST) -> str:
    match node:
        case ast.Name(name):
            text = name
        case ast.Constant(value) if _is_harmless(value):
            text = repr(value)
        case ast.Attribute(value, name):
            text = f"{_operand(value)}.{name}"
        case ast.Subscript(value, index):
            text = f"{_operand(value)}[{_shown(index)}]"
        case ast.Call(function, arguments, keywords):
            text = f"{_operand(function)}({', '.join(map(_shown, [*arguments, *keywords]))})"
        case ast.Starred(value):
            text = f"*{_operand(value)}"
        case ast.keyword(name, value):
            text = f"{name}={_named(name, value)}" if name else f"**{_operand(value)}"
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            text = f"{_operand(left)} {_OPERATORS[type(operator)]} {_operand(right)}"
        case _:
            text = _HIDDEN
    return text


def _operand(node: ast.expr) -> str:
    return f"({_shown(node)})" if isinstance(node, ast.BinOp) else _shown(node)


def _named(name: str, value: ast.expr) -> str:
    """A keyword's value as the key has it, which is hidden unless its literals are harmless.

    A keyword may say that its literal is a secret, as in `password="swordfish"` or `pin=1234`.
    """
    literals = (each.value for each in ast.walk(value) if isinstance(each, ast.Constant))
    is_shown = name in _TIME_UNITS or all(isinstance(each, bool | None) for each in literals)
    return _shown(value) if is_shown else _HIDDEN


def _is_harmless(value: object) -> bool:
    if isinstance(value, str):
        return bool(_SHORT_WORD.fullmatch(value))
    return value is None or (isinstance(value, int | float) and value < _LARGEST_SHOWN)


def _structure(node: object) -> str:
    """All of a node's meaning. Empty fields are left out, because each version of Python adds some."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return f"f{_structure(_parts(node))}"
    if isinstance(node, ast.AST):
        fields = ((name, value) for name, value in sorted(ast.iter_fields(node)) if value not in (None, []))
        return f"{type(node).__name__}({','.join(f'{name}={_structure(value)}' for name, value in fields)})"
    return f"[{','.join(map(_structure, node))}]" if isinstance(node, list) else ascii(node)


def _parts(fstring: ast.JoinedStr) -> list[object]:
    """An f-string's texts and fields, the same on every version of Python.

    Some versions split an f-string's text into several constants, or add empty ones.
    """
    parts: list[object] = []
    for is_text, run in groupby(fstring.values, lambda part: isinstance(part, ast.Constant)):
        alike = list(run)
        parts += ["".join(getattr(part, "value", "") for part in alike)] if is_text else alike
    return [part for part in parts if part != ""]


CURRENT = Spelling(_key, _structure)
