"""Running a job through Celery's tracer."""

from typing import Any, NamedTuple
from weakref import WeakSet

from celery import Task
from celery.app import trace as tracing

from celery_resilient.execution import tracebacks

_ours: WeakSet[Any] = WeakSet()


class Trace(NamedTuple):
    """What Celery's tracer returns: for a failure its `ExceptionInfo`, and otherwise the result's repr."""

    failed: bool = True
    value: Any = None
    runtime: float | None = None

    @property
    def error(self) -> BaseException | None:
        wrapped = self.value.exception if self.failed and self.value else None
        return getattr(wrapped, "exc", wrapped)


def trace(task: Task, request: dict[str, Any], payload: tuple[Any, Any, Any]) -> Trace:
    """Call the task through Celery's tracer. `payload` is the body with its content type and encoding."""
    app = task.app
    if task.__trace__ not in _ours:
        task.__trace__ = tracing.build_tracer(
            task.name, task, app.loader, request.get("hostname"), app=app, Info=_Trimming
        )
        _ours.add(task.__trace__)
    if app.use_fast_trace_task:
        return Trace(*tracing.fast_trace_task(task.name, request["id"], request, *payload))
    return Trace(*tracing.trace_task_ret(task.name, request["id"], request, *payload, app=app))


class _Trimming(tracing.TraceInfo):
    """Celery copies each frame of a traceback. Its own long one would be half the cost of a failure."""

    def handle_error_state(self, *args: Any, **kwargs: Any) -> Any:
        tracebacks.trim(self.retval, keep_last=True)
        return super().handle_error_state(*args, **kwargs)
