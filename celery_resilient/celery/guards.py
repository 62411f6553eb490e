"""Wrappers that put the executor outermost on a task's class, whatever its other bases do."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

from celery import Task

from celery_resilient.celery import log_records
from celery_resilient.core.decision import Progress
from celery_resilient.core.identity import new_id
from celery_resilient.core.records import Job, Labels
from celery_resilient.execution import coroutines, executor
from celery_resilient.execution.calls import Call
from celery_resilient.execution.context import JobContext, current, overrides
from celery_resilient.execution.eager import EagerContext
from celery_resilient.steps import chunks

logger = logging.getLogger("celery_resilient")

Method = Callable[..., Any]

HOOKS = ("on_success", "on_failure", "on_retry", "after_return")


def guard(cls: type[Task]) -> None:
    """Wrap the methods that Celery's tracer calls. A second call on one class changes nothing."""
    log_records.install()
    _wrap(cls, "__call__", _around_call)
    _wrap(cls, "before_start", _around_before_start)
    for hook in HOOKS:
        _wrap(cls, hook, _around_hook)


def await_body(cls: type[Task]) -> None:
    """Make an `async def run` return its result, so that `autoretry_for` and `__call__` enclose it."""
    written = vars(cls).get("run")
    function = getattr(written, "__func__", written)
    if function is None or not inspect.iscoroutinefunction(inspect.unwrap(function)):
        return
    dump_options = _pydantic_dump_options(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        coroutine = function(*args, **kwargs)
        if _awaited_by_caller():
            return coroutine
        result = coroutines.resolved(coroutine)
        is_model = dump_options is not None and hasattr(result, "model_dump")
        return result.model_dump(**dump_options) if is_model else result

    cls.run = staticmethod(run) if isinstance(written, staticmethod) else run


def _pydantic_dump_options(function: Method) -> Any:
    """How `pydantic=True` would have dumped a returned model, had it not been handed a coroutine."""
    if not inspect.isfunction(function):
        return None
    return inspect.getclosurevars(function).nonlocals.get("dump_kwargs")


def _awaited_by_caller() -> bool:
    """A task that async code calls as a function is that code's to await."""
    context = current.get()
    return coroutines.loop_is_running() and not (
        context and context.request and context.request.is_eager and context.request.id
    )


def _wrap(cls: type[Task], name: str, around: Callable[[Method], Method]) -> None:
    method = inspect.getattr_static(cls, name)
    if getattr(method, "is_guard", False) or (name != "__call__" and not overrides(cls, name)):
        return

    def inner(task: Task, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up at each call, because a worker replaces Celery's own `__call__` when it starts.
        bound = method.__get__(task, type(task)) if name in own else getattr(super(cls, task), name)
        return bound(*args, **kwargs)

    own = set(vars(cls))
    wrapper: Any = around(inner)
    wrapper.is_guard, wrapper.__name__ = True, name
    setattr(cls, name, wrapper)


def _prepared_context(task: Task) -> JobContext | None:
    """The context that `executor.execute` has prepared for this call of the tracer."""
    context = current.get()
    return context if context and context.task is task and not context.attempt.entered else None


def _around_call(inner: Method) -> Method:
    """Wrap `__call__`, so that a call from the tracer, an eager call or a direct one reaches the executor."""
    inner = chunks.item_by_item(inner)

    def call(task: Task, /, *args: Any, **kwargs: Any) -> Any:
        if context := _prepared_context(task):
            context.attempt.entered, context.request = True, task.request
            return executor.run_attempt(context, functools.partial(_start, inner, task, args, kwargs))
        if not _needs_context(task):
            return inner(task, *args, **kwargs)
        context, body = (
            _context_in_memory(task, args, kwargs),
            functools.partial(inner, task, *args, **kwargs),
        )
        if isinstance(context, EagerContext):
            return context.run(body)
        with context.active():
            return executor.call_once(body)

    return call


def _start(inner: Method, task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if overrides(task, "before_start"):
        task.before_start(task.request.id, task.request.args, kwargs)
    return inner(task, *args, **kwargs)


def _needs_context(task: Task) -> bool:
    """Whether this is an eager or a direct call that no context covers yet."""
    context, request = current.get(), task.request
    if request.is_eager and request.id:
        return not (context and context.request and context.request.id == request.id and context.task is task)
    is_covered = context is not None and context.task.follows_policy
    return task.follows_policy and not is_covered and not coroutines.loop_is_running()


def _context_in_memory(task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]) -> JobContext:
    request = task.request
    job_id = request.id or new_id()
    job = Job(job_id, Labels("", job_id, task.name, ""), job_id, progress=Progress(retries=request.retries))
    kind = EagerContext if request.is_eager and task.follows_policy and task.is_tracked else JobContext
    context = kind(task, job, Call(args, kwargs))
    context.attempt.entered, context.request = True, request
    return context


def _around_before_start(inner: Method) -> Method:
    def before_start(task: Task, /, *args: Any, **kwargs: Any) -> None:
        # The executor calls it as part of the attempt, so that its errors are classified too.
        if not _prepared_context(task):
            inner(task, *args, **kwargs)

    return before_start


def _around_hook(inner: Method) -> Method:
    def hook(task: Task, /, *args: Any, **kwargs: Any) -> None:
        context = current.get()
        if not (context and context.durable and context.task is task):
            inner(task, *args, **kwargs)
            return
        try:
            context.successor_ids = None
            inner(task, *args, **kwargs)
        except Exception as error:
            # Celery would take it for the job's own failure, and run the errbacks.
            trace = context.error_info(error).traceback
            logger.error("A hook of %s[%s] raised:\n%s", task.name, context.job.labels.task_id, trace)

    return hook
