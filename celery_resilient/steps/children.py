"""`step.call` and `step.map`: making a step's children, waiting for them, and collecting their results.

The results stay in the children's rows. The step's own value holds only their number and their failures.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from celery import Signature, Task
from celery.utils.functional import chunks

from celery_resilient.core.checkpoints import StepStatus
from celery_resilient.core.decision import Cause, Failure, GiveUp, Progress, Reason
from celery_resilient.core.identity import new_id
from celery_resilient.core.records import Child, Labels, NewJob
from celery_resilient.core.states import State
from celery_resilient.core.text import capped
from celery_resilient.core.workflows import DEEPEST, ChildFailure, Fanout, FanoutOptions
from celery_resilient.errors import StepError, StepFailed
from celery_resilient.execution import outcomes
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.sending import wakeups
from celery_resilient.steps import cancelling, signatures
from celery_resilient.steps.engine import Step

_MISSING = object()
_PAGE = 500
_ROOM_FOR_MESSAGES = 250_000
_MOST_DISTINCT_FAILURES = 2000


def run(step: Step, given: object, concurrency: int | None, return_errors: bool) -> list[Any]:
    """The children's results in order, with a `StepFailed` for each that failed if `return_errors`."""
    if step.checkpoint.status is StepStatus.OPEN:
        step.context.require_worker(f"step {step.key!r} has children")
        if step.context.durable:
            _join(step, given, FanoutOptions(concurrency, return_errors, step.compensates))
        else:
            _apply(step, given, return_errors)
    saved = step.outcome()
    with step.context.decrypting():
        results: list[Any] = (
            saved["results"] if "results" in saved else _results(saved["fanout"], saved["total"])
        )
    step.context.secrets.note_children(step.given_key, [each for each in results if each is not _MISSING])
    for failure, positions in saved["failures"]:
        failed = StepFailed(step.given_key, *failure)
        for position in positions:
            results[position] = failed
    if any(result is _MISSING for result in results):
        raise StepError(f"step {step.key!r}: one of its children has been erased, with its result")
    return results


def _join(step: Step, given: object, options: FanoutOptions) -> None:
    context, children = step.context, ledger().children
    lanes: dict[str, Labels] = {}
    began_at, begun = context.now(), step.changed()
    cancelled = cancelling.pending(step) if step.key in context.checkpoints else None
    fanout = context.require_held(retry_until_available(children.begin, context.job, begun, options))
    context.checkpoints[step.key] = step.checkpoint = begun
    if (total := fanout.total) is None:
        total, lanes = _make(step, fanout, given)
    joined = retry_until_available(children.join, context.job, fanout.id, total, cancel=bool(cancelled))
    has_ended, failures = context.require_held(joined)
    if not has_ended:
        for labels in lanes.values():
            wakeups.send(context.task.app, labels, State.QUEUED, began_at)
        why = f"waits for {total:,} children" if total > 1 else "waits for its child"
        step.hold(Cause.CHILDREN, why, fanout.gate, None, until_deadline=not cancelled)
    # If every child succeeded in spite of a cancellation, the body must learn of that.
    if failures and (cancelled := cancelled or cancelling.pending(step)):
        step.cancel(cancelled)
    _conclude(step, {"fanout": fanout.id, "total": total}, failures, options.return_errors)


def _make(step: Step, fanout: Fanout, given: object) -> tuple[int, dict[str, Labels]]:
    """Store the children page by page. Return their number, and the labels of one child in each lane.

    None of them can start before `join`, so a fault or a crash on the way has no effect.
    """
    context, first_id, total, lanes = step.context, int(new_id(), 16), 0, {}
    if fanout.depth > DEEPEST:
        raise StepError(f"step {step.key!r} is past the limit of {DEEPEST} generations of children")

    def missing() -> Iterator[NewJob]:
        nonlocal total
        for position, (task, signature) in enumerate(signatures.checked(step, given)):
            total = position + 1
            if position not in fanout.made:
                new = signatures.new_job(step, task, signature)
                if new.job.labels.line in fanout.lines:
                    raise StepError(
                        f"step {step.key!r}: its child {task.name} would wait for ever, because a job "
                        "above it has the turn for its `ordered_by` value. Give the child its own policy"
                    )
                # Ascending ids make the database give out equally due children in their own order.
                new.job.id = new.job.idempotency_key = f"{first_id + position:032x}"
                lanes[new.job.labels.lane] = new.job.labels
                child = Child(context.job.id, fanout.id, position, bool(getattr(task, "keep_result", False)))
                yield new._replace(state=State.HELD, child=child)

    for page in chunks(missing(), _PAGE):
        context.require_held(retry_until_available(ledger().children.add, context.job, page))
    return total, lanes


def _apply(step: Step, given: object, return_errors: bool) -> None:
    """Without the ledger, the children run here, one after another."""
    results, failures = [], {}
    for position, (task, signature) in enumerate(list(signatures.checked(step, given))):
        result = _applied(task, signature)
        results.append(None if result.failed() else result.result)
        if result.failed():
            info = step.context.error_info(result.result)
            why = f"{task.name} failed"
            failures[position] = ChildFailure(info.error_type, info.error_message, Reason.PERMANENT, why)
            if not return_errors:
                break
    _conclude(step, {"results": results, "total": len(results)}, failures, return_errors)


def _applied(task: Task, signature: Signature) -> Any:
    return task.apply(signature.args, signature.kwargs, **signature.options | {"throw": False})


def _conclude(
    step: Step, value: dict[str, Any], failures: Mapping[int, ChildFailure], return_errors: bool
) -> None:
    if not failures or return_errors:
        step.finish(value | {"failures": _grouped(failures)})
        return
    position, first = min(failures.items())
    why = f"{first.why} (child {position + 1:,} of {value['total']:,})" if value["total"] > 1 else first.why
    give_up = GiveUp(Reason(first.reason), why, Progress())
    step.fail(Failure(Cause.ERROR, why), give_up, shown=(first.error_type, first.message))


def _grouped(failures: Mapping[int, ChildFailure]) -> list[tuple[ChildFailure, list[int]]]:
    """Each distinct failure with its positions. Messages are shortened so that any number of them fits."""
    distinct = len(set(failures.values()))
    room = _ROOM_FOR_MESSAGES // max(distinct, 1)
    positions = defaultdict(list)
    for position, failure in failures.items():
        if distinct > _MOST_DISTINCT_FAILURES:
            short = failure._replace(message="", why="too many children failed: see their dead letters")
        else:
            short = failure._replace(message=capped(failure.message, room), why=capped(failure.why, room))
        positions[short].append(position)
    return list(positions.items())


def _results(fanout_id: str, total: int) -> list[Any]:
    results, after = [_MISSING] * total, -1
    while page := retry_until_available(ledger().children.results, fanout_id, after):
        for position, stored in page:
            if position < total:  # A replay may have been given fewer signatures than the first run.
                results[position] = outcomes.value_of(stored)
        after = page[-1][0]
    return results
