"""The rows that some filters choose: a page of them, how many there are, and when they began and ended."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, NamedTuple

from django.db.models import Count, Max, Min, Q, QuerySet

from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import DeadLetter
from django_celery_resilient.models.job import JOB_SHELF, WAIT_SHELF
from django_celery_resilient.models.letter import LETTER_SHELF
from django_celery_resilient.queries import shelves
from django_celery_resilient.queries.amounts import Amount
from django_celery_resilient.queries.filters import NO_POLICY, PINPOINTS, Filters, M
from django_celery_resilient.queries.shelves import Rows, Shelf

COUNTED = 50_000
"""About how many rows one question may count. What lies beyond is estimated."""

_LONE_COLUMNS = ("gate", "group_id", "root_id")
"""These have too many values to list, and an index each. A filter names the one shelf to read."""


class Place(NamedTuple):
    """A row's place in a list."""

    time: datetime
    pk: Any


class Selection(Generic[M]):
    """Reads by shelves on PostgreSQL, and plainly elsewhere or where a filter picks out a few rows."""

    def __init__(self, filters: Filters[M], columns: Sequence[str] = ()) -> None:
        self.filters: Filters[M] = filters
        self.table: QuerySet[M] = filters.model._default_manager.using(write_alias())
        self.rows: QuerySet[M] = filters.apply(self.table)
        self._time = filters.time_field
        self._given = filters.by_column
        self._columns = tuple(columns) or self._best_columns()
        self._by_shelves = shelves.supported(self.rows) and not PINPOINTS & set(filters.values)

    def page(self, size: int, after: Place | None = None) -> list[M]:
        """The newest rows, or those that follow a place."""
        rows: Rows = self._newest_first(self._on_a_shelf if self._by_shelves else self.rows)
        if after:
            earlier = Q(**{f"{self._time}__lt": after.time}) | Q(pk__lt=after.pk)
            rows = rows.filter(earlier, **{f"{self._time}__lte": after.time})
        if not self._by_shelves:
            return self.fetch([pk for _, pk in rows[:size]])
        then = f"ORDER BY 2 DESC, 3 DESC LIMIT {size:d}"
        shelved: list[Any] = shelves.on_each(rows, self._columns, self._shelves, size, then=then)
        places = [Place(time, pk) for *_, time, pk in (*shelved, *self._unshelved(rows)[:size])]
        return self.fetch([place.pk for place in sorted(places, reverse=True)[:size]])

    def fetch(self, pks: Sequence[Any]) -> list[M]:
        """Rows for a list, in the given order and without their bulky columns."""
        bulky = ("traceback", "original") if self.filters.model is DeadLetter else ("message", "result")
        found = self.table.defer(*bulky).in_bulk(pks)
        return [found[pk] for pk in pks if pk in found]

    def total(self) -> Amount:
        return self.amounts().get((), Amount())

    def amounts(self, *by: str) -> dict[Shelf, Amount]:
        """How many rows have each combination of some of the shelf's columns."""
        sums: dict[Shelf, Amount] = defaultdict(Amount)
        for shelf, amount in self._sizes.items():
            if amount:
                sums[tuple(shelf[self._columns.index(name)] for name in by)] += amount
        return dict(sums)

    def ends(self, by: str) -> dict[str, tuple[datetime, Place]]:
        """For each value of a column: the time of its first row, and the place of its last."""
        if not self._by_shelves:
            spans = self.rows.order_by().values_list(by).annotate(Min(self._time), Max(self._time), Max("pk"))
            return {value: (first, Place(last, pk)) for value, first, last, pk in spans}
        newest = self._newest_first(self._on_a_shelf)
        firsts = self._heads(newest.reverse(), by, then="ORDER BY 2 DESC")
        lasts = self._heads(newest, by, then="ORDER BY 2")
        return {value: (firsts.get(value, last).time, last) for value, last in lasts.items()}

    def known(self) -> dict[str, list[str]]:
        """The values that the table has in each of the columns that lists are filtered by."""
        columns = LETTER_SHELF if self.filters.model is DeadLetter else JOB_SHELF
        found = self._all_shelves if columns == self._columns else shelves.find(self.table, columns)
        known = {name: {shelf[at] for shelf in found} for at, name in enumerate(columns)}
        known["policy"] = {policy or NO_POLICY for policy in known["policy"]}
        return {name: sorted(values - {""}) for name, values in known.items()}

    def _heads(self, rows: Rows, by: str, then: str) -> dict[str, Place]:
        """The first row of each shelf, by its value in a column. Of a value's shelves, the last one wins."""
        at = self._columns.index(by)
        heads = shelves.on_each(rows, self._columns, self._shelves, 1, then=then)
        return {self._shelves[number][at]: Place(*place) for number, *place in heads}

    def _best_columns(self) -> tuple[str, ...]:
        if self.filters.model is DeadLetter:
            return LETTER_SHELF
        if lone := [name for name in _LONE_COLUMNS if name in self._given]:
            return (lone[0],)
        if "partition" in self._given:
            return ("state", "policy")
        return WAIT_SHELF if "waiting_for" in self._given else JOB_SHELF

    @cached_property
    def _all_shelves(self) -> list[Shelf]:
        return shelves.find(self.table, self._columns)

    @cached_property
    def _shelves(self) -> list[Shelf]:
        if self._columns[0] in _LONE_COLUMNS:
            return [(self._given[self._columns[0]],)]
        wanted = {
            at: value if isinstance(value := self._given[name], list) else [value]
            for at, name in enumerate(self._columns)
            if name in self._given
        }
        return [shelf for shelf in self._all_shelves if all(shelf[at] in wanted[at] for at in wanted)]

    @property
    def _on_a_shelf(self) -> QuerySet[M]:
        return self.filters.apply(self.table, but=self._columns)

    @cached_property
    def _sizes(self) -> dict[Shelf, Amount]:
        if not self._by_shelves:
            return _counted(self.rows, self._columns)
        on_shelves = sizes(self._on_a_shelf, self._columns, self._shelves, self._time)
        return on_shelves | _counted(self._unshelved(self._on_a_shelf), self._columns)

    def _unshelved(self, rows: Rows) -> Rows:
        """A workflow's first job does not name itself as its root."""
        if self._columns != ("root_id",):
            return rows.none()
        return rows.filter(task_id=self._given["root_id"]).exclude(root_id=self._given["root_id"])

    def _newest_first(self, rows: QuerySet[M]) -> Rows:
        return rows.order_by(f"-{self._time}", "-pk").values_list(self._time, "pk")


def sizes(rows: Rows, columns: Sequence[str], wanted: Sequence[Shelf], time: str) -> dict[Shelf, Amount]:
    """Count the smaller shelves, and estimate the largest, for which a sample is at its best."""
    if not wanted:
        return {}
    near = rows.filter(**{f"{name}__in": {shelf[at] for shelf in wanted} for at, name in enumerate(columns)})
    if not shelves.supported(rows):
        return _counted(near, columns)
    guesses = shelves.estimate(near, columns)
    rising = sorted(wanted, key=lambda shelf: guesses.get(shelf, 0))
    sums = accumulate(guesses.get(shelf, 0) for shelf in rising)
    small = [shelf for shelf, so_far in zip(rising, sums, strict=True) if so_far <= COUNTED]
    amounts = {shelf: Amount(guesses[shelf], exact=False) for shelf in rising[len(small) :]}
    # The order keeps the planner on the index.
    most, in_order = 2 * COUNTED, rows.order_by(time).values(time)
    for number, size in shelves.on_each(in_order, columns, small, most, select="COUNT(*)"):
        amounts[small[number]] = Amount(size, exact=size < most)
    return amounts


def _counted(rows: Rows, columns: Sequence[str]) -> dict[Shelf, Amount]:
    grouped = rows.order_by().values_list(*columns).annotate(size=Count("*"))
    return {tuple(shelf): Amount(size) for *shelf, size in grouped}
