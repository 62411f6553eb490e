"""The two base classes."""

from collections.abc import Callable, Collection
from datetime import datetime
from functools import cache
from typing import Any, Generic, NoReturn, TypeVar

from celery import Celery
from celery.exceptions import Retry

from celery_resilient import guards, publishing
from celery_resilient import run as runs
from celery_resilient.classify import Verdict
from celery_resilient.core.decision import Cause, Failure
from celery_resilient.core.durations import Duration, in_words, seconds
from celery_resilient.core.identity import derived_id
from celery_resilient.errors import PermanentError
from celery_resilient.execution import describe
from celery_resilient.policy import DEFAULTS, Policy, resolve
from celery_resilient.sending import Starting

T = TypeVar("T")


class _Computed(Generic[T]):
    """A property that a project's own task may still assign to."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, task: object, owner: type | None = None) -> T:
        return self if task is None else self._compute(task)  # type: ignore[return-value]


class TrackedTask(Starting):
    """A task whose jobs are in the ledger, and become dead letters when they fail.

    It adds no run that the task did not ask for: after a crash it runs again only with `acks_late`.
    """

    tracked: bool = True
    """False leaves the task to plain Celery."""
    key: Callable[..., object] | None = None
    """A function of the arguments that names the work, for people to search by. It removes no duplicates."""
    partition: Callable[..., object] | None = None
    """A function of the arguments. Each value has its own breaker and pause."""
    sensitive: Collection[str] = ()
    """Parameters to mask, on top of those whose names look like secrets."""
    replayable: bool = True
    """False for work that must never be run again by hand."""

    follows_policy = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        guards.await_body(cls)
        if isinstance(cls.sensitive, str):
            cls.sensitive = cls.sensitive.replace(",", " ").split()
        if not isinstance(cls.sensitive, Collection):
            raise TypeError(
                f"`sensitive` of {cls.__name__} must list parameter names, not be {cls.sensitive!r}"
            )

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        bound = super().bind(app)
        guards.guard(cls)
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Celery's tracer goes straight to `run` unless a class defines this.
        return super().__call__(*args, **kwargs)

    @_Computed
    def attempt(self) -> int:
        """1 on the first attempt."""
        return int(self.request.retries) + 1

    @_Computed
    def idempotency_key(self) -> str:
        """One value for the job, on every attempt and replay. Inside a step, one for that step."""
        run, step = runs.current.get(), runs.current_step.get()
        if run is None:
            return str(self.request.id or derived_id(id(self.request)))
        if step is None:
            return run.job.idempotency_key
        return derived_id(run.job.idempotency_key, run.job.restarts, step)

    @property
    def request(self) -> Any:
        """Celery's context, which here also reaches the threads that an async body starts."""
        run = runs.current.get()
        if run and run.task is self and run.request and self.request_stack.top is None:
            return run.request
        return super().request

    @property
    def is_tracked(self) -> bool:
        return self.tracked and not self.name.startswith("celery.")

    @property
    def code_policy(self) -> Policy:
        """The policy before the admin's override."""
        return _tracking_policy(bool(self.acks_late or getattr(self, "retry_on_worker_lost", False)))

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        if self.is_tracked:
            publishing.tracked_names.add(self.name)
            if self.app.conf.task_send_sent_event:
                call = describe.Call(
                    args or (), kwargs or {}, options.get("argsrepr"), options.get("kwargsrepr")
                )
                options["argsrepr"], options["kwargsrepr"] = describe.masked(self, call)
        return super().apply_async(args, kwargs, *more, **options)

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
        run, request = runs.current.get(), self.request
        if not (run and run.durable and run.task is self) or request.is_eager or request.called_directly:
            return super().retry(args, kwargs, exc, throw, eta, countdown, max_retries, **options)
        # For an eager request Celery counts, refuses or builds the retry, and publishes nothing.
        request.is_eager, request.retries = True, run.job.progress.retries
        try:
            retry = super().retry(args, kwargs, exc, False, eta, countdown, max_retries, **options)
        except Exception as refusal:
            run.turn.refusal = refusal
            raise
        finally:
            request.is_eager, request.retries = False, run.number - 1
        retry.is_eager = False
        message = run.rewritten(retry, arguments=args is not None or kwargs is not None, options=options)
        if message and not publishing.fits_the_ledger(message.pack()):
            raise PermanentError("the arguments of retry() are too large for the ledger's database") from exc
        run.turn.asked = runs.retry_setback(self, retry, run.now()), exc, message
        if throw:
            raise retry
        return retry

    def on_replace(self, sig: Any) -> Any:
        run = runs.current.get()
        if not (run and run.durable and run.task is self):
            return super().on_replace(sig)
        with publishing.descending_from((run.job.id, "replace")):
            return super().on_replace(sig)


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
        setback = Failure(Cause.ERROR, str(reason), Verdict.TRANSIENT, least)
        self._run("retry_later").turn.asked = setback, None, None

    def snooze(self, duration: Duration) -> NoReturn:
        """Stop here and run again after `duration`. No attempt is spent."""
        run, length = self._run("snooze"), seconds(duration, "duration")
        run.stop(run.halt(Failure(Cause.SNOOZE, f"snoozed for {in_words(length)}", after=length)))

    def _run(self, method: str) -> runs.Run:
        if (run := runs.current.get()) is None:
            raise RuntimeError(f"{method}() works only while {self.name} runs")
        return run


def tracked_tasks(app: Celery) -> dict[str, TrackedTask]:
    return {
        name: task for name, task in app.tasks.items() if isinstance(task, TrackedTask) and task.is_tracked
    }


@cache
def _tracking_policy(reruns_after_crash: bool) -> Policy:
    return DEFAULTS.override(max_attempts=1, max_crashes=DEFAULTS.max_crashes if reruns_after_crash else 1)
