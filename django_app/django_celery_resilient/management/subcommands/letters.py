"""Subcommands that change dead letters."""

import json
from argparse import ArgumentParser
from typing import Any

from django.db.models import QuerySet

from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report
from django_celery_resilient.management.subcommands.base import (
    BulkSubcommand,
    NotedSubcommand,
    Subcommand,
    did_you_mean,
)
from django_celery_resilient.models import Step
from django_celery_resilient.operations import letters, payloads, rewinding
from django_celery_resilient.queries.fields import parse_number
from django_celery_resilient.queries.filters import LetterFilters

_STEPS_TO_COMPARE = 1000
_CAUTIONS = {
    "errbacks_ran": "Their errbacks have already run",
    "timed_out": "Timed out, and may have gone through",
    "over_a_day_old": "Over a day old, so a vendor may have forgotten the idempotency key",
    "completed": "The body had already completed",
    "compensated": "Compensated for a failed step, so a plain replay runs their finished steps again",
    "not_replayable": "Left out, as not replayable or a broken chord that needs `resilient edit`",
}


class Replay(BulkSubcommand):
    """Give dead letters' jobs fresh attempts."""

    action, done = "replay", "Letters replayed"

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--per-second", metavar="N", help="The most to start in a second.")
        steps = parser.add_mutually_exclusive_group()
        steps.add_argument("--start-over", action="store_true", help="Run finished steps again.")
        steps.add_argument("--from-step", type=str.strip, metavar="KEY", help="Run again from this step on.")

    def keywords(self) -> dict[str, Any]:
        rate = None if self.options.per_second is None else parse_number(str(self.options.per_second))
        return {
            "per_second": rate,
            "start_over": self.options.start_over,
            "from_step": self.options.from_step,
        }

    def eligible(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        if (key := self.options.from_step) is None:
            return rows
        reached = rows.filter(rewinding.has_reached(key))
        if rows.exists() and not reached.exists():
            steps = Step.objects.using(rows.db).filter(job__letter__in=rows).values_list("key", flat=True)
            hint = did_you_mean(key, set(steps.order_by()[:_STEPS_TO_COMPARE]))
            raise ValueError(f"None of these jobs has reached step {key!r}. {hint}".strip())
        return reached

    def run(self) -> Report:
        cautions = letters.cautions(LetterFilters(self.filters).apply().using(write_alias()))._asdict()
        report: Any = super().run()
        notes = [f"{words}: {cautions[name]:,}" for name, words in _CAUTIONS.items() if cautions[name]]
        return Report(report.data | {"cautions": cautions}, "\n".join((report.text, *notes)))


class Discard(NotedSubcommand):
    """Close dead letters and erase their payloads."""

    action, done = "discard", "Letters discarded"


class Edit(Subcommand):
    """Replay one dead letter from the start, with other arguments."""

    changes = True

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("id", help="The letter's id.")
        # Django keeps the name "args" for itself.
        parser.add_argument("--args", dest="new_args", metavar="JSON", help="The new positional arguments.")
        parser.add_argument("--kwargs", dest="new_kwargs", metavar="JSON", help="The new keyword arguments.")

    def run(self) -> Report:
        texts = {"--args": self.options.new_args, "--kwargs": self.options.new_kwargs}
        if set(texts.values()) == {None}:
            raise ValueError("Give --args, --kwargs or both. One that is left out stays as it is.")
        found = LetterFilters({"ids": self.options.id}).apply().using(write_alias())[:2]
        if len(found) != 1:
            raise ValueError(f"{self.options.id!r} is not the id of one letter.")
        old = payloads.arguments_of(found[0].job) or ([], {})
        args, kwargs = (_parsed(option, texts[option], kept) for option, kept in zip(texts, old, strict=True))
        with self.rolled_back_if_dry():
            version = found[0].job.idempotency_key
            count = letters.edit_arguments(found[0], args, kwargs, actor=self.options.actor, version=version)
        return self.counted("Letters edited and replayed", count)


def _parsed(option: str, text: str | None, otherwise: object) -> object:
    try:
        return otherwise if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{option} is not JSON: {error}") from None
