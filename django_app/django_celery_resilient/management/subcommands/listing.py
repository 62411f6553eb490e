"""Subcommands that print lists."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any, NamedTuple

from django.db.models import Count, Max, Min, QuerySet

from celery_resilient.core import encryption
from celery_resilient.core.states import State
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report, table
from django_celery_resilient.management.subcommands.base import Subcommand, add_filters
from django_celery_resilient.models import DeadLetter, ReplayBatch
from django_celery_resilient.queries import overview
from django_celery_resilient.queries.actions import recorded_actions
from django_celery_resilient.queries.attempts import failed_attempts
from django_celery_resilient.queries.batches import with_outcomes
from django_celery_resilient.queries.filters import SELECTIVE_FILTERS, JobFilters, LetterFilters

Rows = QuerySet[Any, Any]

_LABELS = "task_id task_name key queue policy partition arguments"
_DEATH = "reason why kind step error_type error_message place"
LETTER = f"id job_id {_LABELS} status {_DEATH} created_at died_at".split()
JOB = f"id {_LABELS} state waiting_for due_at gate failures crashes replays created_at updated_at".split()

_MOST = 100_000


class Listing(NamedTuple):
    rows: Callable[[dict[str, Any]], Rows]
    columns: str = ""
    """Those that fit on a terminal, if not all do."""


def _letters(filters: dict[str, Any]) -> Rows:
    """The open ones, unless the filters look for a particular letter."""
    usual = {} if SELECTIVE_FILTERS & set(filters) else {"status": DeadLetter.Status.OPEN}
    return LetterFilters(usual | filters).apply()


def _groups(filters: dict[str, Any]) -> Rows:
    kinds = _letters(filters).values("kind", "task_name", "error_type", "place")
    grouped: Rows = kinds.annotate(letters=Count("*"), first=Min("died_at"), last=Max("died_at"))
    return grouped.order_by("-letters")


def _actions(filters: dict[str, Any]) -> Rows:
    if filters.keys() - {"by"}:
        raise ValueError("Actions are filtered only with --by.")
    columns = "created_at actor verb subject key error_type note details"
    rows: Rows = recorded_actions(filters.get("by", "").strip()).values(*columns.split())
    return rows


def _plain(rows: Callable[[], Rows], columns: str) -> Listing:
    def unfiltered(filters: dict[str, Any]) -> Rows:
        if filters:
            raise ValueError("Filters apply to letters, groups and jobs.")
        return rows().values(*columns.split())

    return Listing(unfiltered)


_LISTINGS = {
    "letters": Listing(
        lambda filters: _letters(filters).order_by("-died_at", "-pk").values(*LETTER),
        "id died_at status reason task_name key error_type error_message",
    ),
    "groups": Listing(_groups),
    "jobs": Listing(
        lambda filters: (
            JobFilters(filters)
            .apply()
            .order_by("-updated_at", "-pk")
            .values(*JOB, failed_attempts=failed_attempts())
        ),
        "id updated_at state waiting_for task_name key failed_attempts",
    ),
    "breakers": _plain(
        lambda: overview.tripped().order_by("changed_at"), "policy partition state changed_at next_probe_at"
    ),
    "pauses": _plain(overview.pauses, "id policy task_name partition created_at until actor note"),
    "batches": _plain(
        lambda: with_outcomes(ReplayBatch.objects.all()),
        "id created_at action status done total resolved died_again under_way actor why",
    ),
    "workers": _plain(overview.live_workers, "hostname app queues slots started_at seen_at"),
    "actions": Listing(_actions),
}


class Limited(Subcommand):
    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--limit", type=_limit, default=50, metavar="N", help="The most rows to print (50)."
        )

    def listed(self, rows: Rows, columns: str) -> Report:
        limit = self.options.limit
        found = list(rows.using(write_alias())[: limit + 1])
        for row in found:
            if "arguments" in row:
                row["arguments"] = encryption.readable(row["arguments"])
        more = f"\nOnly the first {limit:,} are shown. Raise --limit for more." if found[limit:] else ""
        return Report(found[:limit], table(found[:limit], columns.split()) + more)


class List(Limited):
    """List open letters, their groups, jobs, breakers, pauses, batches, workers or people's actions."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("what", nargs="?", type=str.lower, choices=_LISTINGS, default="letters")
        super().add_arguments(parser)
        add_filters(parser, LetterFilters, JobFilters)
        parser.add_argument("--by", dest="filter_by", metavar="NAME", help="Only this person's actions.")

    def run(self) -> Report:
        listing = _LISTINGS[self.options.what]
        return self.listed(listing.rows(self.filters), listing.columns)


class Scheduled(Limited):
    """List the jobs that wait for their time, soonest first. `celery inspect scheduled` cannot see them."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        add_filters(parser, JobFilters, but=["state"])

    def run(self) -> Report:
        waiting = JobFilters(self.filters | {"state": State.WAITING}).apply().order_by("due_at")
        return self.listed(waiting.values(*JOB), "id due_at waiting_for task_name key queue")


def _limit(text: str) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= _MOST):
        raise ArgumentTypeError(f"must be a whole number from 1 to {_MOST}")
    return int(text)
