"""Checking the signatures that are given to `step.call` and `step.map`, and turning them into jobs."""

from collections.abc import Iterable, Iterator, Mapping, Sized

from celery import Signature, Task

from celery_resilient.core.records import NewJob
from celery_resilient.core.workflows import MOST_CHILDREN
from celery_resilient.errors import StepError
from celery_resilient.outages import retry_until_available
from celery_resilient.sending import interception, on_commit
from celery_resilient.steps.engine import Step
from celery_resilient.unique import NEVER_DROPPED


def checked(step: Step, signatures: object) -> Iterator[tuple[Task, Signature]]:
    """Each signature with its task. Raises `StepError` at the first that cannot be a child."""
    if isinstance(signatures, Mapping | str) or not isinstance(signatures, Iterable):
        raise StepError(f"step {step.key!r} needs a list of signatures, such as `[task.s(x) for x in items]`")
    too_many = StepError(
        f"step {step.key!r} is past the limit of {MOST_CHILDREN:,} children: give each child several items"
    )
    if isinstance(signatures, Sized) and len(signatures) > MOST_CHILDREN:
        raise too_many
    for position, signature in enumerate(signatures):
        if position == MOST_CHILDREN:
            raise too_many
        yield _task_of(step, signature), signature


def new_job(step: Step, task: Task, signature: Signature) -> NewJob:
    """The job that sending the signature would make."""
    try:
        # Celery would keep each child's `AsyncResult` in the parent's request.
        options = signature.options | {"add_to_parent": False}
        if getattr(task, "unique", None):
            options = options | {"headers": (options.get("headers") or {}) | {NEVER_DROPPED: True}}
        _, sent = interception.intercept(task, signature.args, signature.kwargs, options)
        [intercepted] = sent.messages
        # Only the ids of retries are looked for there, and a large map must not make it grow.
        step.context.attempt.sent_task_ids.discard(intercepted.message.headers["id"])
        new = retry_until_available(on_commit.new_job, task, intercepted)
    except Exception as error:
        raise StepError(f"step {step.key!r} cannot send its child {task.name}: {error}") from error
    if new.job.labels.via_broker:
        raise StepError(
            f"step {step.key!r}: only the broker can deliver {task.name} by this route, so it cannot be a "
            "child. Route it straight to a queue"
        )
    return new


def _task_of(step: Step, signature: object) -> Task:
    if not isinstance(signature, Signature):
        raise StepError(
            f"step {step.key!r} needs a signature, such as `task.s(...)`, not a {type(signature).__name__}"
        )
    if signature.subtask_type:
        raise StepError(
            f"step {step.key!r}: a {signature.subtask_type} cannot be a child. Use step.map for tasks that "
            "run side by side, and one step.call after another for a chain"
        )
    if signature.options.get("countdown") or signature.options.get("eta"):
        raise StepError(f"step {step.key!r}: a child takes no countdown or eta. Put a step.delay before it")
    task = step.context.task.app.tasks.get(signature.task)
    if not getattr(task, "is_tracked", False):
        fault = "is not tracked" if task else "is not known to this worker"
        raise StepError(
            f"step {step.key!r}: its child {signature.task} {fault}. A child must be a ResilientTask or a "
            "TrackedTask that its parent's worker imports"
        )
    return task
