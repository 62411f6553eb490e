"""Subcommands that look after the ledger itself."""

from argparse import ArgumentParser
from dataclasses import fields

from django_celery_resilient import health
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report, inert
from django_celery_resilient.management.subcommands.base import Subcommand
from django_celery_resilient.models import ReplayBatch
from django_celery_resilient.operations import batches, jobs
from django_celery_resilient.queries.durations import parse_duration, spell_duration

_LIMITS = {
    "new_letters": "An open letter is new for this long",
    "overdue": "A job may be this late",
    "unclaimed": "A queue may have due jobs and no worker for this long",
    "stalled": "A live worker may do nothing for this long",
    "open_breaker": "A breaker may be open for this long",
    "forgotten_pause": "A pause with no end time may last this long",
}


class Health(Subcommand):
    """Exit with 1 if anything needs a person, such as new letters, overdue jobs or a queue with no worker."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        for limit in fields(health.Limits):
            usual = spell_duration(getattr(health.Limits, limit.name))
            flag, words = f"--{limit.name.replace('_', '-')}", f"{_LIMITS[limit.name]} ({usual})."
            parser.add_argument(flag, default=usual, metavar="DURATION", help=words)

    def run(self) -> Report:
        limits = {name: parse_duration(getattr(self.options, name)).total_seconds() for name in _LIMITS}
        findings = health.examine(health.Limits(**limits))
        failing = [finding.check for finding in findings if not finding.ok]
        return Report(
            {"ok": not failing, "checks": [finding._asdict() for finding in findings]},
            "\n".join(f"{'ok  ' if each.ok else 'FAIL'}  {inert(each.summary)}" for each in findings),
            f"Unhealthy: {', '.join(failing)}" if failing else "",
        )


class Stop(Subcommand):
    """Stop a batch."""

    changes = True
    done = "Batches stopped"

    def act(self, batch: ReplayBatch) -> int:
        return batches.stop(batch, actor=self.options.actor)

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("id", type=int, help="As `list batches` prints it.")

    def run(self) -> Report:
        if not (batch := ReplayBatch.objects.using(write_alias()).filter(pk=self.options.id).first()):
            raise ValueError(f"There is no batch {self.options.id}.")
        with self.rolled_back_if_dry():
            count = self.act(batch)
        return self.counted(self.done, count)


class Continue(Stop):
    """Let a stopped batch go on with the rest, at its rate."""

    done = "Batches continued"

    def act(self, batch: ReplayBatch) -> int:
        return batches.resume(batch, actor=self.options.actor)


class Prune(Subcommand):
    """Delete the closed jobs whose time is up, as the workers do by themselves."""

    changes = True

    def run(self) -> Report:
        count = jobs.prunable().count()
        if not self.options.dry_run:
            with self.progress(count) as advance:
                count = jobs.prune(actor=self.options.actor, progress=advance)
        return self.counted("Jobs pruned", count)


class Erase(Subcommand):
    """Delete the finished and dead jobs of one key, with their letters, history and steps."""

    changes = True

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("key", help="The exact key.")

    def run(self) -> Report:
        options = self.options
        found = jobs.with_key(options.key)
        if options.dry_run:
            count = found.filter(jobs.ERASABLE).count()
        else:
            count = jobs.erase(options.key, actor=options.actor)
        left = found.exclude(jobs.ERASABLE).count()
        report = self.counted("Jobs erased", count, under_way=left)
        if not left:
            return report
        problem = f"Jobs of this key that are under way: {left:,}. Cancel them, then erase again."
        return report._replace(problem=problem)
