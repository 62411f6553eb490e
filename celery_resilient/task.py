"""The two base classes, `TrackedTask` and `ResilientTask`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache, partial
from typing import Any, Generic, NoReturn, TypeVar

from asgiref.sync import sync_to_async
from celery import Celery, Task, uuid
from celery.contrib.django.task import DjangoTask
from celery.exceptions import Reject, Retry
from celery.result import AsyncResult
from django.db import transaction

from celery_resilient.celery import guards, sender_patches
from celery_resilient.classify import Verdict
from celery_resilient.core import grouping, selectors
from celery_resilient.core.decision import Cause, Failure
from celery_resilient.core.durations import Duration, in_words, seconds
from celery_resilient.core.identity import derived_id
from celery_resilient.core.selectors import Selector
from celery_resilient.errors import PermanentError, StepError, StepFailed, TransientError
from celery_resilient.execution import calls, describe, executor, reporting
from celery_resilient.execution.calls import Call
from celery_resilient.execution.context import JobContext, current, current_step, running
from celery_resilient.execution.durable import DurableContext
from celery_resilient.outages import retry_until_available
from celery_resilient.policy import DEFAULTS, Policy, resolve
from celery_resilient.sending import delay, interception, job_ids, now, on_commit
from celery_resilient.steps import chunks
from celery_resilient.unique import NEVER_DROPPED, Debounce, Unique
from celery_resilient.unique import check as check_unique

T = TypeVar("T")

_FINAL_ERRORS = (PermanentError, Reject, StepError, StepFailed)
"""Errors that say themselves what follows. `autoretry_for` retries one only if it names it."""
_SELECTORS = ("key", "partition", "tenant_of", "ordered_by")


class _Computed(Generic[T]):
    """A property that a project's own task may still assign to."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, task: object, owner: type | None = None) -> T:
        return self if task is None else self._compute(task)  # type: ignore[return-value]


class TrackedTask(Task):
    """A task whose jobs are in the ledger, and become dead letters when they fail.

    It adds no run that the task did not ask for: after a crash it runs again only with `acks_late`.
    """

    tracked: bool = True
    """False leaves the task to plain Celery."""
    key: Selector | None = None
    """Names the work, for people to search by. It removes no duplicates."""
    partition: Selector | None = None
    """Each value has its own breaker and pause."""
    unique: Unique | Debounce | bool | None = None
    """Drops or merges a call that equals an earlier one. True is `Unique()`."""
    keep_result: bool = False
    """Keeps the result in the ledger, as `Job.result`, for as long as the job is kept."""
    tenant_of: Selector | None = None
    """Each value is a tenant. A policy's tenants take turns, and each has the policy's tenant limits."""
    ordered_by: Selector | None = None
    """Jobs with one value, across the tasks of the policy, run one at a time in the order sent."""
    sensitive: Collection[str] = ()
    """Parameters, nested keys and steps whose values are secret, on top of those whose names look so."""
    replayable: bool = True
    """False for work that must never be run again by hand."""

    follows_policy = False
    keeps_message = False
    """A kept result comes with the job's arguments, as `django.tasks` needs."""
    override_max_retries = sender_patches.PerRequest()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        guards.await_body(cls)
        for name in ("delay_on_commit", "apply_async_on_commit"):
            if getattr(cls, name) is getattr(DjangoTask, name):  # Celery's own would write no job.
                setattr(cls, name, getattr(TrackedTask, name))
        for option in _SELECTORS:
            selectors.check(cls, option, getattr(cls, option, None))
        check_unique(cls)
        if cls.run is not Task.run:
            grouping.check(cls)
        if isinstance(cls.sensitive, str):
            cls.sensitive = cls.sensitive.replace(",", " ").split()
        if not isinstance(cls.sensitive, Collection):
            raise TypeError(
                f"`sensitive` of {cls.__name__} must list parameter names, not be {cls.sensitive!r}"
            )

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        sender_patches.wrap_argument_check(cls, chunks.check_arguments)
        bound = super().bind(app)
        guards.guard(cls)
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Celery's tracer goes straight to `run` unless a class defines this.
        return super().__call__(*args, **kwargs)

    @_Computed
    def attempt(self) -> int:
        """1 on the first attempt."""
        self._require_own_thread("attempt")
        return int(self.request.retries) + 1

    @_Computed
    def idempotency_key(self) -> str:
        """One value for the job, on every attempt and replay. Inside a step, one for that step."""
        self._require_own_thread("idempotency_key")
        context, step = current.get(), current_step.get()
        if context is None:
            return str(self.request.id or derived_id(id(self.request)))
        if step is None:
            return context.job.idempotency_key
        return derived_id(
            context.job.idempotency_key, context.job.restarts, context.given_keys.get(step, step)
        )

    @property
    def request(self) -> Any:
        """Celery's context, which here also reaches the threads that an async body starts."""
        context = current.get()
        if context and context.task is self and context.request and self.request_stack.top is None:
            return context.request
        return super().request

    @property
    def is_tracked(self) -> bool:
        return self.tracked and not self.name.startswith("celery.")

    @property
    def needs_ledger(self) -> bool:
        """Whether its jobs must not go by the broker, which cannot keep them unique or in order."""
        return bool(self.unique or getattr(self, "ordered_by", None))

    @property
    def code_policy(self) -> Policy:
        """The policy before the admin's override."""
        return _tracking_policy(bool(self.acks_late or getattr(self, "retry_on_worker_lost", False)))

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: Any = None,
        producer: Any = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        """Celery's `apply_async`. A `ResilientTask`'s job, or a successor, goes straight into the ledger."""
        original = super().apply_async

        def send(producer: Any) -> Any:
            if more:
                return original(args, kwargs, task_id, producer, *more, **options)
            return original(args, kwargs, task_id=task_id, producer=producer, **options)

        if not self.is_tracked:
            return send(producer)
        job_ids.tracked_names.add(self.name)
        if self.app.conf.task_send_sent_event:
            call = Call(args or (), kwargs or {}, options.get("argsrepr"), options.get("kwargsrepr"))
            options |= calls.for_show(self, call).reprs
        if self.unique and delay.is_part_of_canvas(options):
            options["headers"] = {**(options.get("headers") or {}), NEVER_DROPPED: True}
        if delay.joins_transaction(self, producer, options):
            if producer and not task_id:  # Beat's call keeps its id, as another producer's does.
                task_id = uuid()
            return on_commit.send(self, args, kwargs, options | {"task_id": task_id}, original)
        if delay.goes_to_ledger(self, producer, options):
            return delay.send(self, send, producer)
        # A worker will apply it too, but a fault in it should reach the caller.
        describe.selected(self, "tenant_of", Call(args or (), kwargs or {}))
        return send(producer)

    async def adelay(self, /, *args: Any, **kwargs: Any) -> AsyncResult:
        """`delay` for async code."""
        return await sync_to_async(self.delay)(*args, **kwargs)

    def progress(self, done: int, total: int | None = None, note: str = "") -> None:
        """Say how far the job has got, for `Job.progress` and the admin. It may be called for every row.

        The call makes no query. The latest report is written twice a second, and when the attempt ends.
        """
        report = reporting.checked(done, total, note)
        if context := current.get():
            context.report(report)
        else:
            self._require_own_thread("progress")

    def at(self, when: datetime, /, *args: Any, **kwargs: Any) -> AsyncResult:
        """Run at `when`, however far away. The job is written in the caller's transaction."""
        if not isinstance(when, datetime):
            raise TypeError(
                f"at() takes a datetime first, not {when!r}. For a wait, add it to timezone.now()."
            )
        if when.utcoffset() is None:
            raise ValueError(
                f"at() needs a datetime with a time zone, because {when} is a different moment on "
                "each machine: use timezone.now() or timezone.make_aware()"
            )
        if not self._uses_ledger:
            return self.apply_async(args, kwargs, eta=when)
        return on_commit.send(self, args, kwargs, {"eta": when})

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> AsyncResult | None:
        """`delay`, written in the caller's transaction: both happen or neither."""
        return self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        **options: Any,
    ) -> AsyncResult | None:
        """`apply_async`, written in the caller's transaction. Without the ledger it returns None."""
        options["task_id"] = task_id
        if self._uses_ledger:
            return on_commit.send(self, args, kwargs, options)
        transaction.on_commit(partial(self.apply_async, args, kwargs, **options))
        return None

    def now(self, /, *args: Any, **kwargs: Any) -> AsyncResult:
        """Try up to three times here, and then go to the background. The result is ready if a try succeeded.

        An error that would have made a dead letter is raised instead.
        """
        if self._uses_ledger:
            return now.run(self, args, kwargs)
        result = self.apply(args, kwargs, throw=False)
        result.maybe_throw()
        return result

    def chunks(self, it: Iterable[Sequence[Any]], n: int) -> Any:
        """Celery's `chunks`, with each chunk a job of this task that resumes from the item that failed."""
        if self.ordered_by is not None:
            raise TypeError(f"{self.name} has `ordered_by`, and a chunk cannot wait in several lines at once")
        return chunks.Chunks(self.s(), it, n, app=self.app) if self.is_tracked else super().chunks(it, n)

    def retry(
        self,
        args: Any = None,
        kwargs: Any = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: datetime | None = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Retry:
        """Celery's `retry`, with its own count and delay. The job waits in the ledger."""
        if isinstance(exc, _FINAL_ERRORS) and sender_patches.is_blanket_autoretry(self, _FINAL_ERRORS):
            raise exc
        has_arguments = args is not None or kwargs is not None
        args, kwargs = chunks.retried(self, args, kwargs)
        context, request = self._durable_context, self.request
        if context is None or request.is_eager or request.called_directly:
            return super().retry(args, kwargs, exc, throw, eta, countdown, max_retries, **options)
        # For an eager request Celery counts, refuses or builds the retry, and publishes nothing.
        request.is_eager, request.retries = True, context.job.progress.retries
        try:
            retry = super().retry(args, kwargs, exc, False, eta, countdown, max_retries, **options)
        except Exception as refusal:
            context.attempt.refusal = refusal
            raise
        finally:
            request.is_eager, request.retries = False, context.number - 1
        retry.is_eager, message = False, None
        if has_arguments or options:
            message = interception.retried_message(
                self, context.message, retry, arguments=has_arguments, options=options
            )
            if context.would_leave_ledger(message) and context.checkpoints:
                raise StepError(
                    "a retry through an exchange is a new job, which would repeat this one's steps: "
                    "use retry(queue=...) with a queue on a direct exchange"
                ) from exc
            if not retry_until_available(context.ledger.storage.fits, len(message.pack())):
                raise PermanentError(
                    "the arguments of retry() are too large for the ledger's database"
                ) from exc
        context.attempt.asked = executor.retry_failure(self, retry, context.now()), exc, message
        if throw:
            raise retry
        return retry

    def replace(self, sig: Any) -> Any:
        chunks.refuse_within(self, "replace() would drop the chunk's other items")
        if (context := self._durable_context) and context.job.parent_id:
            raise StepError("replace() would leave a child's parent without its result: use step.call")
        return super().replace(sig)

    def on_replace(self, sig: Any) -> Any:
        if (context := self._durable_context) is None:
            return super().on_replace(sig)
        with context.sending_successors_of((context.job.id, "replace")):
            return super().on_replace(sig)

    @property
    def _uses_ledger(self) -> bool:
        return bool(self.is_tracked and not self.app.conf.task_always_eager)

    @property
    def _durable_context(self) -> DurableContext | None:
        context = current.get()
        return context if isinstance(context, DurableContext) and context.task is self else None

    def _require_own_thread(self, name: str) -> None:
        """Raise in a thread that a job has started, where nothing says which job it is."""
        is_outside = current.get() is None and self.request_stack.top is None
        if is_outside and any(context.task is self for context in tuple(running)):
            raise RuntimeError(
                f"self.{name} is not known in a thread that the task started. Read it before starting the "
                "thread, or run the thread's function with contextvars.copy_context().run"
            )


class ResilientTask(TrackedTask):
    """A tracked task with a policy: classified retries, timeouts, crash recovery, breakers and steps."""

    policy: Policy | str = "default"
    """A `Policy`, or the name of one that is declared elsewhere in the code or only in the admin."""

    follows_policy = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not isinstance(cls.policy, Policy | str):
            raise TypeError(f"the policy of {cls.__name__} must be a Policy or its name, not {cls.policy!r}")
        resolve(cls.policy)

    @property
    def code_policy(self) -> Policy:
        return resolve(self.policy)

    def classify(self, error: BaseException) -> Verdict | None:
        """Override it to judge this task's own errors. None leaves the error to the built-in rules."""
        return None

    def retry_later(self, reason: str, after: Duration | None = None) -> None:
        """Ask for another attempt, at least `after` from now, without raising.

        The body goes on and its transaction commits. The attempt is spent.
        """
        least = None if after is None else seconds(after, "after")
        context, why, error = self._context_for("retry_later"), str(reason), None
        if context.secrets.exist:
            # The reason may quote a secret, so it goes where an error's message does.
            why, error = "the task asked for another attempt", TransientError(why, least)
        context.attempt.asked = Failure(Cause.ERROR, why, Verdict.TRANSIENT, least), error, None

    def snooze(self, duration: Duration) -> NoReturn:
        """Stop here and run again after `duration`. No attempt is spent."""
        context, length = self._context_for("snooze"), seconds(duration, "duration")
        context.stop(context.stop_for(Failure(Cause.SNOOZE, f"snoozed for {in_words(length)}", after=length)))

    def _context_for(self, method: str) -> JobContext:
        if (context := current.get()) is None:
            raise RuntimeError(f"{method}() works only while {self.name} runs")
        return context


@cache
def _tracking_policy(reruns_after_crash: bool) -> Policy:
    return DEFAULTS.override(max_attempts=1, max_crashes=DEFAULTS.max_crashes if reruns_after_crash else 1)
