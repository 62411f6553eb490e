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
from django_celery_resilient.models.job import JOB_INDEX_PREFIX, WAIT_INDEX_PREFIX
from django_celery_resilient.models.letter import LETTER_INDEX_PREFIX
from django_celery_resilient.queries import index_prefixes
from django_celery_resilient.queries.amounts import Amount
from django_celery_resilient.queries.attempts import failed_attempts
from django_celery_resilient.queries.filters import NO_POLICY, SELECTIVE_FILTERS, Filters, M
from django_celery_resilient.queries.index_prefixes import Prefix, Rows

COUNTED = 50_000
"""About how many rows one query counts exactly. The rest are estimated from a sample."""

_SINGLE_COLUMN_INDEXES = ("gate", "group_id", "root_id")
"""These have too many values to list, and an index each. A filter names the one prefix to read."""


class Position(NamedTuple):
    """A row's position in a list."""

    time: datetime
    pk: Any


class Selection(Generic[M]):
    """Reads by index prefix on PostgreSQL. Other databases, and selective filters, get ordinary queries."""

    def __init__(self, filters: Filters[M], columns: Sequence[str] = ()) -> None:
        self.filters: Filters[M] = filters
        self.table: QuerySet[M] = filters.model._default_manager.using(write_alias())
        self.rows: QuerySet[M] = filters.apply(self.table)
        self._time = filters.time_field
        self._given = filters.by_column
        self._columns = tuple(columns) or self._best_columns()
        self._by_prefixes = index_prefixes.supported(self.rows) and not SELECTIVE_FILTERS & set(
            filters.values
        )

    def page(self, size: int, after: Position | None = None) -> list[M]:
        """The newest rows, or those that follow a position."""
        rows: Rows = self._newest_first(self._within_prefix if self._by_prefixes else self.rows)
        if after:
            earlier = Q(**{f"{self._time}__lt": after.time}) | Q(pk__lt=after.pk)
            rows = rows.filter(earlier, **{f"{self._time}__lte": after.time})
        if not self._by_prefixes:
            return self.fetch([pk for _, pk in rows[:size]])
        then = f"ORDER BY 2 DESC, 3 DESC LIMIT {size:d}"
        indexed: list[Any] = index_prefixes.on_each(rows, self._columns, self._prefixes, size, then=then)
        positions = [Position(time, pk) for *_, time, pk in (*indexed, *self._outside_prefixes(rows)[:size])]
        return self.fetch([position.pk for position in sorted(positions, reverse=True)[:size]])

    def fetch(self, pks: Sequence[Any]) -> list[M]:
        """Rows for a list, in the given order and without their bulky columns."""
        rows: Rows = self.table
        if self.filters.model is DeadLetter:
            rows = rows.defer("traceback", "original")
        else:
            rows = rows.defer("message", "result").annotate(failed_attempts=failed_attempts())
        found = rows.in_bulk(pks)
        return [found[pk] for pk in pks if pk in found]

    def total(self) -> Amount:
        return self.amounts().get((), Amount())

    def amounts(self, *by: str) -> dict[Prefix, Amount]:
        """How many rows have each combination of some of the prefix's columns."""
        sums: dict[Prefix, Amount] = defaultdict(Amount)
        for prefix, amount in self._sizes.items():
            if amount:
                sums[tuple(prefix[self._columns.index(name)] for name in by)] += amount
        return dict(sums)

    def ends(self, by: str) -> dict[str, tuple[datetime, Position]]:
        """For each value of a column: the time of its first row, and the position of its last."""
        if not self._by_prefixes:
            spans = self.rows.order_by().values_list(by).annotate(Min(self._time), Max(self._time), Max("pk"))
            return {value: (first, Position(last, pk)) for value, first, last, pk in spans}
        newest = self._newest_first(self._within_prefix)
        firsts = self._heads(newest.reverse(), by, then="ORDER BY 2 DESC")
        lasts = self._heads(newest, by, then="ORDER BY 2")
        return {value: (firsts.get(value, last).time, last) for value, last in lasts.items()}

    def known(self) -> dict[str, list[str]]:
        """The values that the table has in each of the columns that lists are filtered by."""
        columns = LETTER_INDEX_PREFIX if self.filters.model is DeadLetter else JOB_INDEX_PREFIX
        found = self._all_prefixes if columns == self._columns else index_prefixes.find(self.table, columns)
        known = {name: {prefix[at] for prefix in found} for at, name in enumerate(columns)}
        known["policy"] = {policy or NO_POLICY for policy in known["policy"]}
        return {name: sorted(values - {""}) for name, values in known.items()}

    def _heads(self, rows: Rows, by: str, then: str) -> dict[str, Position]:
        """The first row of each prefix, by its value in a column. A value's last prefix wins."""
        at = self._columns.index(by)
        heads = index_prefixes.on_each(rows, self._columns, self._prefixes, 1, then=then)
        return {self._prefixes[number][at]: Position(*position) for number, *position in heads}

    def _best_columns(self) -> tuple[str, ...]:
        if self.filters.model is DeadLetter:
            return LETTER_INDEX_PREFIX
        if lone := [name for name in _SINGLE_COLUMN_INDEXES if name in self._given]:
            return (lone[0],)
        if "partition" in self._given:
            return ("state", "policy")
        return WAIT_INDEX_PREFIX if "waiting_for" in self._given else JOB_INDEX_PREFIX

    @cached_property
    def _all_prefixes(self) -> list[Prefix]:
        return index_prefixes.find(self.table, self._columns)

    @cached_property
    def _prefixes(self) -> list[Prefix]:
        if self._columns[0] in _SINGLE_COLUMN_INDEXES:
            return [(self._given[self._columns[0]],)]
        wanted = {
            at: value if isinstance(value := self._given[name], list) else [value]
            for at, name in enumerate(self._columns)
            if name in self._given
        }
        return [prefix for prefix in self._all_prefixes if all(prefix[at] in wanted[at] for at in wanted)]

    @property
    def _within_prefix(self) -> QuerySet[M]:
        return self.filters.apply(self.table, but=self._columns)

    @cached_property
    def _sizes(self) -> dict[Prefix, Amount]:
        if not self._by_prefixes:
            return _counted(self.rows, self._columns)
        on_prefixes = sizes(self._within_prefix, self._columns, self._prefixes, self._time)
        return on_prefixes | _counted(self._outside_prefixes(self._within_prefix), self._columns)

    def _outside_prefixes(self, rows: Rows) -> Rows:
        """The chosen rows that no prefix holds. A workflow's first job does not name itself as its root."""
        if self._columns != ("root_id",):
            return rows.none()
        return rows.filter(task_id=self._given["root_id"]).exclude(root_id=self._given["root_id"])

    def _newest_first(self, rows: QuerySet[M]) -> Rows:
        return rows.order_by(f"-{self._time}", "-pk").values_list(self._time, "pk")


def sizes(rows: Rows, columns: Sequence[str], wanted: Sequence[Prefix], time: str) -> dict[Prefix, Amount]:
    """Count the smaller prefixes, and estimate the largest, for which a sample is at its best."""
    if not wanted:
        return {}
    near = rows.filter(
        **{f"{name}__in": {prefix[at] for prefix in wanted} for at, name in enumerate(columns)}
    )
    if not index_prefixes.supported(rows):
        return _counted(near, columns)
    guesses = index_prefixes.estimate(near, columns)
    rising = sorted(wanted, key=lambda prefix: guesses.get(prefix, 0))
    sums = accumulate(guesses.get(prefix, 0) for prefix in rising)
    small = [prefix for prefix, so_far in zip(rising, sums, strict=True) if so_far <= COUNTED]
    amounts = {prefix: Amount(guesses[prefix], exact=False) for prefix in rising[len(small) :]}
    # The order keeps the planner on the index.
    most, in_order = 2 * COUNTED, rows.order_by(time).values(time)
    for number, size in index_prefixes.on_each(in_order, columns, small, most, select="COUNT(*)"):
        amounts[small[number]] = Amount(size, exact=size < most)
    return amounts


def _counted(rows: Rows, columns: Sequence[str]) -> dict[Prefix, Amount]:
    grouped = rows.order_by().values_list(*columns).annotate(size=Count("*"))
    return {tuple(prefix): Amount(size) for *prefix, size in grouped}
