"""Subcommands for policies, and for which tasks they cover."""

from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any, NamedTuple

from celery import Task
from django.core.exceptions import ValidationError

from celery_resilient.policy import Policy, PolicyError
from celery_resilient.task import TrackedTask
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report, facts, table
from django_celery_resilient.management.subcommands.base import Subcommand, require_known
from django_celery_resilient.models import RetryPolicy
from django_celery_resilient.operations import policies
from django_celery_resilient.queries.policy_fields import text_field
from django_celery_resilient.registry import project_tasks

_BRIEF = ("max_attempts", "backoff", "delay", "max_delay", "timeout", "deadline", "max_crashes")
_BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


class Policies(Subcommand):
    """List the policies as they are in effect, or show or override one."""

    changes = True

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("name", nargs="?", type=str.strip)
        edits = parser.add_mutually_exclusive_group()
        edits.add_argument(
            "--set",
            action="extend",
            nargs="+",
            metavar="FIELD=VALUE",
            help="An empty value follows the code.",
        )
        edits.add_argument("--revert", type=int, metavar="ID", help="Undo one change of its history.")

    def run(self) -> Report:
        using = write_alias()
        with self.rolled_back_if_dry():
            policies.sync()
            return self._all(using) if self.options.name is None else self._one(using)

    def _all(self, using: str) -> Report:
        if self.options.set or self.options.revert is not None:
            raise ValueError("Name the policy to change.")
        rows = [_described(row) for row in RetryPolicy.objects.using(using)]
        return Report(rows, table(rows, ("name", *_BRIEF, "overridden")))

    def _one(self, using: str) -> Report:
        rows, options = RetryPolicy.objects.using(using), self.options
        require_known("policy", options.name, list(rows.values_list("name", flat=True)))
        row = rows.get(name=options.name)
        if options.set:
            count = policies.change(row.name, dict(map(_assignment, options.set)), actor=options.actor)
            return self.counted("Fields changed", count)
        if options.revert is not None:
            if not (made := row.changes.using(using).filter(pk=options.revert).first()):
                raise ValueError(f"Policy {row.name!r} has no change {options.revert}.")
            return self.counted("Fields changed", policies.revert(made, actor=options.actor))
        described = _described(row)
        history = list(row.changes.using(using).values("id", "created_at", "actor", "before", "after"))
        return Report(described | {"history": history}, f"{facts(described)}\n\nHistory\n{table(history)}")


class Audit(Subcommand):
    """List each task, whether it is covered, and the policy in effect for it."""

    def run(self) -> Report:
        overrides = {row.name: row for row in RetryPolicy.objects.using(write_alias())}
        rows = [_coverage(task, overrides)._asdict() for task in project_tasks()]
        brief = [row | {name: (row["effective"] or {}).get(name) for name in _BRIEF} for row in rows]
        covered = sum(row["covered"] for row in rows)
        total = f"Covered: {covered} of {len(rows)} tasks. Durations are in seconds."
        return Report(rows, f"{table(brief, ('task', 'covered', 'by', 'policy', *_BRIEF))}\n{total}")


class _Coverage(NamedTuple):
    task: str
    covered: bool
    by: str | None = None
    policy: str | None = None
    effective: dict[str, Any] | None = None


def _coverage(task: Task, overrides: dict[str, RetryPolicy]) -> _Coverage:
    if not (isinstance(task, TrackedTask) and task.is_tracked):
        return _Coverage(task.name, covered=False)
    policy = task.code_policy
    if not task.follows_policy:
        effective = {"max_crashes": policy.max_crashes}  # Its retries are its own.
        return _Coverage(task.name, covered=True, by="TrackedTask", effective=effective)
    effective = asdict(_in_effect(overrides.get(policy.name), policy))
    return _Coverage(task.name, covered=True, by="ResilientTask", policy=policy.name, effective=effective)


def _in_effect(row: RetryPolicy | None, policy: Policy) -> Policy:
    try:
        return row.applied_to(policy) if row else policy
    except PolicyError:  # The workers do not use an override that no longer fits the code.
        return policy


def _described(row: RetryPolicy) -> dict[str, Any]:
    effective = asdict(_in_effect(row, row.code_policy()))
    return effective | {"overridden": policies.overridden(row), "tasks": row.tasks}


def _assignment(text: str) -> tuple[str, object]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise ValueError(f"Write {text!r} as FIELD=VALUE.")
    require_known("field", name := name.lower().replace("-", "_"), policies.FIELDS)
    try:
        return name, _value(name, value) if value else None
    except ValidationError as error:
        raise ValueError(f"{name}: {error.messages[0]}") from None


def _value(name: str, text: str) -> object:
    field: Any = RetryPolicy._meta.get_field(name)
    if reader := text_field(name):
        return reader().clean(text)
    spelled = "_".join(text.lower().replace("-", " ").split()) if field.choices else text
    return field.to_python(_BOOLEANS.get(text.lower(), text) if name == "breaker" else spelled)
