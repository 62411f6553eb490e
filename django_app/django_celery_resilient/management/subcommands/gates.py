"""Subcommands for pauses and breakers."""

from argparse import ArgumentParser
from typing import Any

from django.db.models import QuerySet

from celery_resilient.core.text import label
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report, cell, inert
from django_celery_resilient.management.subcommands.base import Subcommand, require_known
from django_celery_resilient.models import Circuit
from django_celery_resilient.operations import gates
from django_celery_resilient.queries import overview
from django_celery_resilient.queries.durations import parse_moment
from django_celery_resilient.queries.fields import integer_ids

_COLUMNS = {"policy": "policy", "task": "task_name", "partition": "partition"}


class Scoped(Subcommand):
    changes = True
    parts: tuple[str, ...] = tuple(_COLUMNS)

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        for part in cls.parts:
            parser.add_argument(f"--{part}", type=str.strip, help=f"Only of this {part}.")
        parser.add_argument("--all", action="store_true", help="Needed if nothing narrows it.")

    def scope(self, **more: Any) -> dict[str, Any]:
        given = {part: value for part in self.parts if (value := getattr(self.options, part)) is not None}
        # An unset shell variable must not widen one partition to all of them.
        if blank := [part for part, value in given.items() if not value]:
            raise ValueError(f"--{blank[0]} is empty: give a value, or leave it out.")
        if not (given or more or self.options.all):
            flags = ", ".join(f"--{part}" for part in self.parts)
            raise ValueError(f"Give {flags}, or --all to mean every one.")
        return {_COLUMNS[part]: label(value) for part, value in given.items()} | more

    def act(self, done: str, operation: Any, rows: QuerySet[Any]) -> Report:
        rows = rows.using(write_alias())
        count = rows.count() if self.options.dry_run else operation(rows, actor=self.options.actor)
        return self.counted(done, count)


class PauseJobs(Scoped):
    """Hold the jobs of a policy, task or partition."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--until", "--for", metavar="TIME", help="When it ends: 2030-01-31 14:05, or 2h.")
        parser.add_argument("--note", default="", help="Why.")
        parser.add_argument("--force", action="store_true", help="Take a name that no code or job has yet.")

    def run(self) -> Report:
        options, scope = self.options, self.scope()
        if not options.force:
            _require_known_names(scope)
        until = None if options.until is None else parse_moment(options.until, ahead=True)
        with self.rolled_back_if_dry():
            pause = gates.pause(**scope, note=options.note, until=until, actor=options.actor)
        what = f"{inert(str(pause))}, until {cell(until) if until else 'somebody resumes it'}"
        endangered = gates.endangered_by(pause)
        notes = (
            [f"Jobs that will expire or pass their deadline while it holds them: {endangered:,}"]
            if endangered
            else []
        )
        pause_id = None if options.dry_run else pause.pk
        return self.counted("Pauses made", 1, what, *notes, id=pause_id, until=until, endangered=endangered)


class Resume(Scoped):
    """End pauses."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("ids", nargs="*", type=int, metavar="id", help="As `list pauses` prints it.")
        super().add_arguments(parser)

    def run(self) -> Report:
        ids = integer_ids().clean(",".join(map(str, self.options.ids)))
        scope = self.scope(pk__in=ids) if ids else self.scope()
        return self.act("Pauses ended", gates.resume, overview.pauses().filter(**scope))


class Reset(Scoped):
    """Let open breakers release their jobs, without waiting for a probe."""

    parts = ("policy", "partition")

    def run(self) -> Report:
        opened = Circuit.objects.filter(state=Circuit.State.OPEN, **self.scope())
        return self.act("Breakers reset", gates.reset, opened)


def _require_known_names(scope: dict[str, str]) -> None:
    """A misspelt pause would hold nothing, while its author believes that it does."""
    if unknown := gates.unknown_name(**scope):
        require_known(*unknown, "To pause it all the same, give --force.")
