"""The class that `TASKS` names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from typing import Any

from celery import uuid
from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.tasks import DEFAULT_TASK_QUEUE_NAME, Task, TaskResult, signals
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.utils.module_loading import import_string, module_has_submodule

from celery_resilient.core import clock
from celery_resilient.core.lanes import EXACT_PRIORITY_HEADER
from celery_resilient.core.text import label
from celery_resilient.policy import Policy
from django_celery_resilient import times
from django_celery_resilient.backend import celery_tasks, results
from django_celery_resilient.checks import TAG
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Job

_OPTIONS = ("POLICY", "TASK_POLICIES")


class ResilientBackend(BaseTaskBackend):
    """Runs `@task` functions on Celery's workers, each as a `ResilientTask` named by its dotted path."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        for name in self.options:
            if name not in _OPTIONS:
                near = "".join(
                    f" Did you mean {each!r}?" for each in get_close_matches(name.upper(), _OPTIONS, 1)
                )
                raise ImproperlyConfigured(f"TASKS[{alias!r}] has an unknown option {name!r}.{near}")
        self._policy: Policy | str = self.options.get("POLICY", "default")
        self._task_policies: dict[str, Policy | str] = self.options.get("TASK_POLICIES", {})
        if not isinstance(self._task_policies, dict) or not all(
            isinstance(policy, Policy | str) for policy in (self._policy, *self._task_policies.values())
        ):
            raise ImproperlyConfigured(
                f"In TASKS[{alias!r}], POLICY must be a Policy or its name, and TASK_POLICIES a dict "
                "from tasks' dotted paths to the same."
            )

    def validate_task(self, task: Task[Any, Any]) -> None:
        """Django calls it when a task is defined, so it also makes the task known to Celery."""
        super().validate_task(task)
        self._register(task)

    def enqueue(self, task: Task[Any, Any], args: Any, kwargs: dict[str, Any]) -> TaskResult[Any, Any]:
        """Write the job in the caller's transaction."""
        self.validate_task(task)
        result = results.new(task, uuid(), args, kwargs, self.alias, clock.now())
        options: dict[str, Any] = {}
        if task.queue_name != DEFAULT_TASK_QUEUE_NAME:  # Celery's routes place the others.
            options["queue"] = task.queue_name
        if task.run_after:
            options["countdown"] = max(times.epoch(task.run_after) - clock.now(), 0)
        headers = {results.HEADER: results.header(result), EXACT_PRIORITY_HEADER: int(task.priority)}
        self._register(task).apply_async_on_commit(
            result.args, result.kwargs, result.id, headers=headers, **options
        )
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult[Any, Any]:
        jobs = Job.objects.using(write_alias()).filter(task_id=label(result_id))
        job = jobs.order_by("-created_at").first()
        if job is None or (task := celery_tasks.django_task(job.task_name)) is None:
            raise TaskResultDoesNotExist(result_id)
        return results.of_job(task, job)

    def check(self, **kwargs: Any) -> Any:
        return [
            checks.Error(
                f"TASK_POLICIES of TASKS[{self.alias!r}] names {path!r}, which is not a task.",
                hint="Give the dotted path of the module that defines it, and its name.",
                id=f"{TAG}.E010",
            )
            for path in self._task_policies
            if not _is_task(path)
        ]

    def discover(self) -> None:
        """Import the tasks that a worker must know: those of each app's `tasks`, and of `TASK_POLICIES`."""
        for task in _tasks_of_apps():
            self._register(task)  # One that names another backend may come here by `using(backend=...)`.
        for path in self._task_policies:
            with suppress(ImportError):  # `check` reports it.
                import_string(path)

    def _register(self, task: Task[Any, Any]) -> Any:
        return celery_tasks.register(task, self._task_policies.get(task.module_path, self._policy))


def _tasks_of_apps() -> Iterator[Task[Any, Any]]:
    for config in apps.get_app_configs():
        if module_has_submodule(config.module, "tasks"):
            members = list(vars(import_module(f"{config.name}.tasks")).values())
            # By type, because `isinstance` would evaluate lazy objects.
            yield from (each for each in members if issubclass(type(each), Task))


def _is_task(path: str) -> bool:
    try:
        found = import_string(path)
    except ImportError:
        return False
    return isinstance(found, Task) and found.module_path == path
