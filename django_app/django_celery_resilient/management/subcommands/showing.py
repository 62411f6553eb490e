"""The subcommand that tells one job's story."""

from argparse import ArgumentParser
from contextlib import suppress
from typing import Any

from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report, facts, table
from django_celery_resilient.management.subcommands.base import Subcommand
from django_celery_resilient.management.subcommands.listing import JOB, LETTER
from django_celery_resilient.models import Action, DeadLetter, Job
from django_celery_resilient.operations import audit, payloads
from django_celery_resilient.queries.filters import BadFilter, JobFilters, LetterFilters

_MOST = 20
_OF_THE_LETTER = ("id", *(name for name in LETTER if name not in (*JOB, "job_id")), "traceback")
_HISTORY = {
    "attempts": "number ended_at cause step hostname error_type error_message why",
    "steps": "position key kind status failures updated_at",
    "actions": "created_at actor verb note",
}


class Show(Subcommand):
    """Show a job with its letter, attempts, steps and people's actions."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("name", help="A letter's id, a job's id, a task id or a key.")
        parser.add_argument(
            "--reveal", action="store_true", help="Print the true arguments and step values. This is audited."
        )

    def run(self) -> Report:
        if not (jobs := _named(self.options.name)):
            raise ValueError(
                f"No job has the id or key {self.options.name!r}. It may not have reached a worker yet, "
                "its task may not be tracked, or it finished and has been pruned."
            )
        if self.options.reveal:
            audit.record_jobs(write_alias(), Action.Verb.REVEAL, [job.pk for job in jobs], self.options.actor)
        stories = [_story(job, reveal=self.options.reveal) for job in jobs]
        return Report(stories, f"\n\n{'=' * 40}\n\n".join(map(_told, stories)))


def _named(name: str) -> list[Job]:
    """All that the name may mean, newest first: "7" is a letter's id, and may be a key as well."""
    jobs = Job.objects.using(write_alias())
    found = list(JobFilters({"q": name}).apply(jobs).order_by("-updated_at")[:_MOST])
    with suppress(BadFilter):
        found += JobFilters({"ids": name}).apply(jobs)[:_MOST]
    with suppress(BadFilter):
        found += jobs.filter(letter__in=LetterFilters({"ids": name}).apply())[:_MOST]
    return list(dict.fromkeys(found))


def _story(job: Job, *, reveal: bool) -> dict[str, Any]:
    story = {name: getattr(job, name) for name in JOB}
    if reveal and (arguments := payloads.arguments_of(job)):
        story["args"], story["kwargs"] = arguments
    story["letter"] = DeadLetter.objects.using(write_alias()).filter(job=job).values(*_OF_THE_LETTER).first()
    for part, columns in _HISTORY.items():
        secret = ["value"] if reveal and part == "steps" else []
        story[part] = list(getattr(job, part).using(write_alias()).values(*columns.split(), *secret))
    return story


def _told(story: dict[str, Any]) -> str:
    parts = [facts({name: value for name, value in story.items() if name not in ("letter", *_HISTORY)})]
    if story["letter"]:
        parts.append(f"Dead letter\n{facts(story['letter'])}")
    return "\n\n".join(parts + [f"{part.title()}\n{table(story[part])}" for part in _HISTORY if story[part]])
