"""Changing any number of rows, in flat memory and short transactions."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from celery.utils.functional import chunks
from django.db import InterfaceError, OperationalError, connections, transaction
from django.db.models import F, QuerySet

from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.ledger.session import BATCH
from django_celery_resilient.models import Counter

logger = logging.getLogger("celery_resilient")

Change = Callable[[str, Sequence[Any]], int]
"""Changes the rows that have these primary keys on this database, and counts those that it changed."""
Progress = Callable[[int], object]
"""Called with the number of rows in each finished page."""


def apply(rows: QuerySet[Any], change: Change, progress: Progress | None = None) -> int:
    """Make the change to each page of rows in a transaction of its own, and count the rows changed."""
    using, changed = _alias_of(rows), 0
    for page in pages(rows.using(using)):
        changed += _isolating_failures(using, page, change)
        if progress:
            progress(len(page))
    return changed


def narrowed(rows: QuerySet[Any], *conditions: Any, **lookups: Any) -> QuerySet[Any]:
    """Leave out early what a change would pass over anyway, unless Django allows no more filters."""
    return rows if _is_final(rows) else rows.filter(*conditions, **lookups)


def pages(rows: QuerySet[Any]) -> Iterator[list[Any]]:
    """Primary keys, each once, however the rows change between pages."""
    keys = rows.values_list("pk", flat=True)
    if _is_final(rows):
        # A slice would shift as its first rows changed, so its keys are read at once.
        yield from chunks(iter(keys), BATCH)
        return
    rest = keys = keys.order_by("pk")
    while page := list(rest[:BATCH]):
        yield page
        if len(page) < BATCH:
            return
        rest = keys.filter(pk__gt=page[-1])


@contextmanager
def writing(using: str) -> Iterator[None]:
    """A transaction that may read before it writes."""
    with transaction.atomic(using):
        if connections[using].vendor == "sqlite":
            # SQLite waits for the write lock only in a transaction that has read nothing yet.
            Counter.objects.using(using).filter(name="").update(value=F("value"))
        yield


def _alias_of(rows: QuerySet[Any]) -> str:
    """The database to write on: never a replica, but the ledger's own connection if the rows are on it."""
    return write_alias() if rows.db in connections else rows.db


def _is_final(rows: QuerySet[Any]) -> bool:
    return bool(rows.query.is_sliced or rows.query.combinator)


def _isolating_failures(using: str, keys: Sequence[Any], change: Change) -> int:
    """Halve a page that fails until the row at fault is alone."""
    try:
        with writing(using):
            return change(using, keys)
    except (InterfaceError, OperationalError):
        raise  # The database's fault, not a row's.
    except Exception:
        if len(keys) == 1:
            logger.exception("Row %s cannot be changed, and is passed over", keys[0])
            return 0
    half = len(keys) // 2
    return _isolating_failures(using, keys[:half], change) + _isolating_failures(using, keys[half:], change)
