"""System checks: the mistakes that would otherwise show only in production, or never."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any

from celery import Task
from celery.exceptions import ImproperlyConfigured
from django.conf import settings
from django.core import checks
from django.core.checks import CheckMessage
from django.db import Error, connections

from celery_resilient.policy import DEFAULTS, Policy, declared
from celery_resilient.task import ResilientTask, TrackedTask
from django_celery_resilient import conf
from django_celery_resilient.ledger import support
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import RetryPolicy
from django_celery_resilient.operations.policies import overridden
from django_celery_resilient.queries.spelling import closest
from django_celery_resilient.registry import project_tasks

TAG = "celery_resilient"

_OPTIONS = (
    *("policy", "key", "partition", "sensitive", "replayable", "tracked"),
    *("unique", "keep_result", "tenant_of", "ordered_by"),
)
_POLICY_FIELDS = {field.name for field in fields(Policy)} - {"name"}
_NEAR_A_POLICY, _NEAR_AN_OPTION, _NEAR_A_SETTING = 0.6, 0.8, 0.85


def register() -> None:
    checks.register(check_settings, TAG)
    checks.register(check_database, TAG)
    checks.register(check_tasks, TAG)


def check_database(databases: Sequence[str] | None = None, **_kwargs: Any) -> list[CheckMessage]:
    connection = connections[write_alias()]
    try:
        if support.is_configured(connection):
            support.require_vendor(connection)
            if connection.alias in (databases or ()):
                support.require_features(connection)
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id=f"{TAG}.E004")]
    return []


def check_settings(**_kwargs: Any) -> list[CheckMessage]:
    found: list[CheckMessage] = []
    for read in conf.SETTINGS.values():
        try:
            read()
        except ValueError as error:
            found.append(checks.Error(f"{error}.", id=f"{TAG}.E001"))
    for name in sorted(set(dir(settings)) - set(conf.SETTINGS)):
        meant = _did_you_mean(name, conf.SETTINGS, _NEAR_A_SETTING)
        if meant or name.startswith(conf.PREFIX):
            problem = f"{name} is not a setting, and has no effect."
            hint = meant or f"The settings are {', '.join(conf.SETTINGS)}."
            found.append(checks.Warning(problem, hint, id=f"{TAG}.W001"))
    return found


def check_tasks(databases: Sequence[str] | None = None, **_kwargs: Any) -> list[CheckMessage]:
    try:
        tasks = project_tasks()
    except Exception as error:
        raised = f"{type(error).__name__}: {error}"
        problem = f"The tasks cannot be checked, because importing them raised {raised}"
        return [checks.Warning(problem, id=f"{TAG}.W002")]
    following = [task for task in tasks if isinstance(task, ResilientTask) and task.is_tracked]
    return [
        *_unknown_policies(following, databases or ()),
        *_clashing_policies(following),
        *(message for task in tasks for message in _options_of(task)),
    ]


def _unknown_policies(tasks: Iterable[ResilientTask], databases: Sequence[str]) -> Iterator[CheckMessage]:
    unknown = [task for task in tasks if task.code_policy.name not in declared()]
    in_the_admin = _tuned_in_the_admin() if unknown and write_alias() in databases else set()
    for task in unknown:
        if (name := task.code_policy.name) not in in_the_admin:
            advice = f"It has the defaults until the admin sets it. If that is meant, write Policy({name!r})."
            hint = _did_you_mean(name, {*declared(), *in_the_admin}, _NEAR_A_POLICY) or advice
            yield checks.Warning(f"No code declares the policy {name!r}.", hint, task.name, f"{TAG}.W003")


def _tuned_in_the_admin() -> set[str]:
    """The names of the policies that have an override.

    A row alone proves nothing: workers make one for every name, misspelt or not.
    """
    try:
        rows = list(RetryPolicy.objects.using(write_alias()))
    except Error:  # Not migrated yet.
        return set()
    return {row.name for row in rows if overridden(row)}


def _clashing_policies(tasks: Iterable[ResilientTask]) -> Iterator[CheckMessage]:
    users: dict[str, dict[Policy, str]] = defaultdict(dict)
    for task in tasks:
        users[task.code_policy.name].setdefault(task.code_policy, task.name)
    for name, versions in users.items():
        latest = declared().get(name, DEFAULTS.override(name=name))
        if len(versions) > 1 or latest not in versions:
            yield checks.Error(
                f"Different policies are named {name!r}. See the tasks {', '.join(versions.values())}.",
                "They would share one override and one breaker. Write the policy once, or rename one.",
                id=f"{TAG}.E002",
            )


def _options_of(task: Task) -> Iterator[CheckMessage]:
    written = _written_on(task)
    if isinstance(written.get("policy"), Policy) and not isinstance(task, ResilientTask):
        problem = "Only a ResilientTask follows a policy."
        yield checks.Error(problem, "Add base=ResilientTask.", task.name, f"{TAG}.E003")
    if not isinstance(task, TrackedTask):
        return
    for name in written:
        if hint := _meant_by(name, task):
            problem = f"{name} is not a task option, and has no effect."
            yield checks.Warning(problem, hint, task.name, f"{TAG}.W004")


def _written_on(task: Task) -> dict[str, object]:
    """The attributes that the project's own decorators and classes have set."""
    own = (each for each in reversed(type(task).__mro__) if each not in ResilientTask.__mro__)
    return {name: value for each in own for name, value in vars(each).items() if not name.startswith("_")}


def _meant_by(name: str, task: Task) -> str | None:
    if name in _OPTIONS or hasattr(ResilientTask, name):
        return None
    if name in _POLICY_FIELDS and isinstance(task, ResilientTask):
        return f"Did you mean policy=Policy(..., {name}=...)?"
    return _did_you_mean(name, (*_OPTIONS, "classify"), _NEAR_AN_OPTION)


def _did_you_mean(name: str, known: Iterable[str], cutoff: float) -> str | None:
    near = closest(name, known, cutoff)
    return f"Did you mean {near!r}?" if near else None
