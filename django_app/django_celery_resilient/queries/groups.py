"""Dead letters grouped by task, error type and place in the code."""

from datetime import datetime
from typing import NamedTuple

from django.core.paginator import Page, Paginator

from django_celery_resilient.models import DeadLetter
from django_celery_resilient.queries.amounts import Amount
from django_celery_resilient.queries.selection import Selection

PAGE = 50


class Group(NamedTuple):
    example: DeadLetter
    size: Amount
    first_seen: datetime
    last_seen: datetime


def groups(letters: Selection[DeadLetter], number: str | None) -> tuple[list[Group], "Page[str]"]:
    """One page of the groups, the largest first."""
    amounts, ends = letters.amounts("kind"), letters.ends("kind")
    sizes = {kind: amounts.get((kind,), Amount()) for kind in ends}
    largest_first = sorted(ends, key=lambda kind: (sizes[kind], kind), reverse=True)
    page = Paginator(largest_first, PAGE).get_page(number)
    examples = letters.fetch([ends[kind][1].pk for kind in page])
    # A letter that has just died again may be of another kind by now.
    found = [(each, ends[each.kind]) for each in examples if each.kind in ends]
    return [Group(each, sizes[each.kind], first, last.time) for each, (first, last) in found], page
