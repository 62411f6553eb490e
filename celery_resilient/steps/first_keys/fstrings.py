"""`ast.unparse` as each version of Python does it. They differ in the quotes of f-strings."""

import ast
import copy
from enum import Enum, auto

_QUOTES = ("'", '"', '"""', "'''")


class Quoting(Enum):
    DISTINCT = auto()
    """Python 3.11: an f-string's quote is in none of its fields, whose strings have no backslashes."""
    REUSED = auto()
    """The first releases of 3.12 and 3.13: the fields have no say in the quote."""
    DISTINCT_IF_POSSIBLE = auto()
    """Their later releases."""


def unparse(quoting: Quoting, node: ast.AST) -> str:
    if any(isinstance(each, ast.JoinedStr) for each in ast.walk(node)):
        node = _Writer(quoting, in_field=False).visit(copy.deepcopy(node))
    return ast.unparse(node)


class _Writer(ast.NodeTransformer):
    """Replaces each f-string by a name that is its text, which `ast.unparse` writes as it is."""

    def __init__(self, quoting: Quoting, *, in_field: bool) -> None:
        self._quoting = quoting
        self._avoids_backslashes = in_field and quoting is Quoting.DISTINCT

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if self._avoids_backslashes and isinstance(node.value, str):
            return ast.Name((node.kind or "") + _quoted([(_escaped(node.value, keep="\n\t"), True)]))
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        if self._avoids_backslashes:
            return ast.Name("f" + _quoted([(_escaped(self._text(node), keep="\n\t"), True)]))
        parts = []
        for part in node.values:
            if isinstance(part, ast.Constant):
                parts.append((_escaped(self._text(part)), True))
            else:
                parts.append((self._text(part), self._quoting is Quoting.DISTINCT))
        return ast.Name("f" + _quoted(parts, prefer_distinct=self._quoting is Quoting.DISTINCT_IF_POSSIBLE))

    def _text(self, node: ast.expr) -> str:
        if isinstance(node, ast.JoinedStr):
            return "".join(map(self._text, node.values))
        if not isinstance(node, ast.FormattedValue):
            return str(getattr(node, "value", "")).replace("{", "{{").replace("}", "}}")
        value = _Writer(self._quoting, in_field=True).visit(node.value)
        # The test of a conditional expression is put in brackets in the same cases as a field.
        code = ast.unparse(ast.IfExp(value, ast.Name(""), ast.Name("")))[len(" if ") : -len(" else ")]
        conversion = f"!{chr(node.conversion)}" if node.conversion != -1 else ""
        spec = f":{self._text(node.format_spec)}" if node.format_spec else ""
        return "{" + " " * code.startswith("{") + code + conversion + spec + "}"


def _escaped(text: str, keep: str = "") -> str:
    return "".join(
        each
        if each in keep or (each.isprintable() and each != "\\")
        else each.encode("unicode_escape").decode()
        for each in text
    )


def _quoted(parts: list[tuple[str, bool]], *, prefer_distinct: bool = False) -> str:
    """Join the parts in quotes. With each part comes whether it rules out the quotes that it contains."""
    quotes, written = list(_QUOTES), ""
    for text, rules_out in parts:
        free = [each for each in quotes if each not in text and ("\n" not in text or len(each) > 1)]
        if free and (rules_out or prefer_distinct):
            quotes = free
        written += text
        if rules_out and text:
            quotes.sort(key=lambda quote, last=text[-1]: quote[0] == last)  # type: ignore[misc]
            if quotes[0][0] == text[-1]:
                written = f"{written[:-1]}\\{text[-1]}"
    return quotes[0] + written + quotes[0]
