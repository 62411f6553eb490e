"""The Celery task that runs each of Django's tasks, and sends Django's signals around it."""

from __future__ import annotations

import inspect
from typing import Any

from celery import shared_task
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus, signals
from django.utils.json import normalize_json

from celery_resilient import Policy, ResilientTask
from celery_resilient.core import clock
from celery_resilient.execution import error_text
from celery_resilient.execution.context import current
from django_celery_resilient import times
from django_celery_resilient.backend import results

_registered: dict[str, tuple[Task[Any, Any], Any]] = {}


def register(task: Task[Any, Any], policy: Policy | str) -> Any:
    """The Celery task for one of Django's, which the first call makes for every Celery app."""
    path = task.module_path
    if path not in _registered:
        _registered[path] = task, shared_task(_body(task), name=path, base=_DjangoTask, policy=policy)
    return _registered[path][1]


def django_task(name: str) -> Task[Any, Any] | None:
    """The task as it was defined, if this process has imported it."""
    return _registered[name][0] if name in _registered else None


class _DjangoTask(ResilientTask):
    serializer = "json"
    ignore_result = True
    keep_result = True
    keeps_message = True

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        result = self.request.django_result = self._running()
        _send(signals.task_started, result)

    def on_success(self, retval: Any, task_id: str, args: Any, kwargs: Any) -> None:
        _send(signals.task_finished, self._ended(TaskResultStatus.SUCCESSFUL, _return_value=retval))

    def on_failure(self, exc: BaseException, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None:
        result, context = self._ended(TaskResultStatus.FAILED), current.get()
        if hasattr(self.request, "django_result"):  # Otherwise the job's history had the error already.
            info = context.error_info(exc) if context else error_text.error_info(exc)
            result.errors.append(results.error(info.error_type, info.traceback))
        _send(signals.task_finished, result)

    def _running(self) -> TaskResult[Any, Any]:
        result, now = self._so_far(), times.moment(clock.now())
        result.worker_ids.append(self.request.hostname or "")
        started_at = result.started_at or now
        return results.update(
            result, status=TaskResultStatus.RUNNING, started_at=started_at, last_attempted_at=now
        )

    def _ended(self, status: TaskResultStatus, **more: Any) -> TaskResult[Any, Any]:
        result = getattr(self.request, "django_result", None) or self._so_far()
        return results.update(result, status=status, finished_at=times.now(), **more)

    def _so_far(self) -> TaskResult[Any, Any]:
        request, context = self.request, current.get()
        header = (request.headers or {}).get(results.HEADER)
        result = results.as_sent(_registered[self.name][0], request.id, request.args, request.kwargs, header)
        if context and context.durable and context.job.recorded_attempts:
            results.add_history(result, context.job.id)
        return result


def _send(signal: Any, result: TaskResult[Any, Any]) -> None:
    signal.send(type(result.task.get_backend()), task_result=result)


def _body(task: Task[Any, Any]) -> Any:
    """The task's function as Celery calls it: with no `context` parameter, and returning JSON's types."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if task.takes_context:
            request = _registered[task.module_path][1].request
            args = (TaskContext(task_result=request.django_result), *args)
        return task.func(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        return normalize_json(call(*args, **kwargs))

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        return normalize_json(await call(*args, **kwargs))

    body: Any = run_async if inspect.iscoroutinefunction(task.func) else run
    parameters = list(inspect.signature(task.func).parameters.values())
    body.__signature__ = inspect.Signature(parameters[task.takes_context :])
    body.__name__, body.__module__, body.__doc__ = task.name, task.func.__module__, task.func.__doc__
    return body
