"""The subcommand that prints one job with its history."""

from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django.db.models import Model

from celery_resilient.core import encryption
from celery_resilient.core.states import State
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report, cell, facts, inert, table
from django_celery_resilient.management.subcommands.base import Subcommand
from django_celery_resilient.management.subcommands.listing import JOB, LETTER
from django_celery_resilient.models import Action, DeadLetter, Job, JobProgress, Step
from django_celery_resilient.models.job import Failing
from django_celery_resilient.operations import audit, payloads
from django_celery_resilient.queries import flow
from django_celery_resilient.queries.arguments import by_name
from django_celery_resilient.queries.filters import BadFilter, JobFilters, LetterFilters
from django_celery_resilient.queries.workflows import Node, tree_of

_MOST = 20
_OF_THE_LETTER = ("id", *(name for name in LETTER if name not in (*JOB, "job_id")), "traceback")
_OF_THE_PROGRESS = ("done", "total", "note")
_HISTORY = {
    "attempts": "number ended_at cause step hostname error_type error_message why",
    "steps": "position key kind status failures updated_at",
    "signals": "created_at name actor step received_at",
    "actions": "created_at actor verb note",
}


class Show(Subcommand):
    """Show a job with its letter, attempts, steps, signals, workflow and people's actions."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("name", help="A letter's id, a job's id, a task id or a key.")
        parser.add_argument(
            "--reveal",
            action="store_true",
            help="Print the true arguments, step values and errors. It is audited.",
        )

    def run(self) -> Report:
        if not (jobs := _named(self.options.name)):
            raise ValueError(
                f"No job has the id or key {self.options.name!r}. It may not have reached a worker yet, "
                "its task may not be tracked, or it finished and has been pruned."
            )
        if self.options.reveal:
            audit.record_jobs(write_alias(), Action.Verb.REVEAL, [job.pk for job in jobs], self.options.actor)
        details = [_job_detail(job, reveal=self.options.reveal) for job in jobs]
        return Report(details, f"\n\n{'=' * 40}\n\n".join(map(_as_text, details)))


def _named(name: str) -> list[Job]:
    """All that the name may mean, newest first: "7" is a letter's id, and may be a key as well."""
    jobs = Job.objects.using(write_alias())
    found = list(JobFilters({"q": name}).apply(jobs).order_by("-updated_at")[:_MOST])
    with suppress(BadFilter):
        found += JobFilters({"ids": name}).apply(jobs)[:_MOST]
    with suppress(BadFilter):
        found += jobs.filter(letter__in=LetterFilters({"ids": name}).apply())[:_MOST]
    return list(dict.fromkeys(found))


def _job_detail(job: Job, *, reveal: bool) -> dict[str, Any]:
    detail = {name: getattr(job, name) for name in JOB}
    detail["arguments"] = encryption.readable(job.arguments)
    if job.tenant is not None:
        detail["tenant"] = job.tenant
    if blocker := flow.blocker(job):
        detail["blocked"], detail["job_ahead"] = blocker
    detail["named_arguments"] = by_name(job)
    detail["progress"] = job.progress and {name: getattr(job.progress, name) for name in _OF_THE_PROGRESS}
    counts = getattr(job, "duplicates", None)
    detail["duplicates_absorbed"] = (counts and counts.absorbed) or None
    detail["duplicate_of"] = counts and counts.absorbed_by
    if reveal and (arguments := payloads.arguments_of(job)):
        detail["args"], detail["kwargs"] = arguments
    letter = DeadLetter.objects.using(write_alias()).filter(job=job).first()
    detail["letter"] = letter and _columns(letter, _OF_THE_LETTER, reveal=reveal)
    for part, columns in _HISTORY.items():
        rows = getattr(job, part).using(write_alias()).all()
        detail[part] = [_columns(row, columns.split(), reveal=reveal) for row in rows.iterator()]
    detail["workflow"] = [_node(node) for node in tree_of(job)]
    return detail


def _node(node: Node) -> dict[str, Any]:
    if job := node.job:
        known = {name: getattr(job, name) for name in ("id", "task_name", "state", "waiting_for")}
        until = job.due_at if job.state in (State.WAITING, State.HELD) else None
        return {"depth": node.depth, **known, "until": until, "waits_for": node.waits_for}
    assert node.children
    states = {each.state: each.jobs for each in node.children.states}
    return {"depth": node.depth, "step": node.children.step, "total": node.children.total, "states": states}


def _line(node: dict[str, Any]) -> str:
    if "step" in node:
        counts = ", ".join(f"{jobs:,} {state}" for state, jobs in node["states"].items())
        words = [f"step {node['step']!r}:", counts or "no children"]
    else:
        until = node["until"] and f"until {cell(node['until'])}"
        words = [
            node["task_name"],
            node["id"],
            node["state"],
            node["waits_for"] or node["waiting_for"],
            until,
        ]
    return "  " * int(node["depth"]) + inert("  ".join(str(each) for each in words if each))


def _columns(row: Model, names: Sequence[str], *, reveal: bool) -> dict[str, Any]:
    if reveal and isinstance(row, Failing):
        payloads.reveal_error(row)
    found = {name: getattr(row, name) for name in names}
    if reveal and isinstance(row, Step):
        found["value"] = row.value and encryption.readable(row.value)
    return found


def _bar(progress: JobProgress) -> str:
    if progress.percent is None:
        return str(progress)
    return f"[{'#' * (progress.percent // 5):.<20}] {progress}"


def _as_text(detail: dict[str, Any]) -> str:
    if detail["progress"]:
        detail = detail | {"progress": _bar(JobProgress(**detail["progress"]))}
    parts = [
        facts(
            {
                name: value
                for name, value in detail.items()
                if name not in ("letter", "arguments", "workflow", *_HISTORY)
            }
        )
    ]
    if detail["workflow"]:
        parts.append("\n".join(["Workflow", *map(_line, detail["workflow"])]))
    if detail["letter"]:
        parts.append(f"Dead letter\n{facts(detail['letter'])}")
    return "\n\n".join(
        parts + [f"{part.title()}\n{table(detail[part])}" for part in _HISTORY if detail[part]]
    )
