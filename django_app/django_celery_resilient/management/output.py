"""What the commands print. Text that came from a job never reaches the terminal as a control code."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from textwrap import indent
from typing import Any, NamedTuple

from django.core.serializers.json import DjangoJSONEncoder
from django.utils import timezone

from celery_resilient.core.text import capped

Row = Mapping[str, Any]

_WIDEST_CELL = 80


class Report(NamedTuple):
    data: object
    """What `--json` prints."""
    text: str
    problem: str = ""
    """Makes the exit status 1."""


def as_json(data: object) -> str:
    return json.dumps(data, cls=DjangoJSONEncoder, indent=2)


def inert(text: str) -> str:
    """Spell out line breaks, escape codes and all else that does not print."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(rows: Sequence[Row], columns: Iterable[str] = ()) -> str:
    if not rows:
        return "None."
    names = list(columns or rows[0])
    lines = [[name.replace("_", " ").upper() for name in names]]
    lines += [[_fitted(name, cell(row[name])) for name in names] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def facts(row: Row) -> str:
    """The facts that are not empty, one a line. A text's own lines are indented, so none poses as a fact."""
    return "\n".join(
        f"{name.replace('_', ' ')}:{_block(value)}"
        for name, value in row.items()
        if value not in (None, "", [])
    )


def cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{timezone.localtime(value) if value.tzinfo else value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict | list):
        return inert(json.dumps(value, cls=DjangoJSONEncoder, ensure_ascii=False)) if value else "-"
    return "-" if value in (None, "") else inert(str(value))


def _fitted(name: str, text: str) -> str:
    """Free text is shortened. Names and ids never are, since people copy them."""
    return capped(text, _WIDEST_CELL) if name in ("error_message", "note", "details") else text


def _block(value: object) -> str:
    if isinstance(value, str) and "\n" in value:
        return "\n" + indent("\n".join(map(inert, value.rstrip().split("\n"))), "    ")
    return f" {cell(value)}"
