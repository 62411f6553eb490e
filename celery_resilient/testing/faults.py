"""Crashes between a job's steps, and at the end of its body."""

from collections import Counter

from celery_resilient.celery.simulated import Killed
from celery_resilient.core.checkpoints import StepStatus
from celery_resilient.core.decision import Cause
from celery_resilient.core.records import Interruption
from celery_resilient.execution.claimed import ClaimedContext
from celery_resilient.execution.context import JobContext

RERUN = "the test runs it again from its saved steps"


class Faults:
    def __init__(self) -> None:
        self.crashes: list[str] = []
        self.crashes_in: dict[tuple[str, int], None] = {}
        """Each task's name with the number of the run to kill."""
        self._runs: Counter[str] = Counter()
        self.reruns = False
        self.unsafe: list[str] = []

    def after_step(self, context: JobContext, key: str) -> None:
        if not isinstance(context, ClaimedContext):
            return  # The step ran in its caller, which a test cannot kill.
        if (given := context.given_keys.get(key, key)) in self.crashes:
            self.crashes.remove(given)
            raise Killed(Interruption(Cause.CRASH, f"the test killed it after step {key!r}"))
        if self.reruns and self._follows_its_path(context, key):
            raise Killed(Interruption(Cause.SHUTDOWN, RERUN))

    def crash_in(self, task_name: str, run: int) -> None:
        self.crashes_in[task_name, self._runs[task_name] + run] = None

    def after_body(self, context: JobContext) -> None:
        name = context.task.name
        self._runs[name] += 1
        if (run := (name, self._runs[name])) in self.crashes_in:
            del self.crashes_in[run]
            raise Killed(Interruption(Cause.CRASH, "the test killed it as its body returned"))

    def _follows_its_path(self, context: JobContext, key: str) -> bool:
        finished = (
            saved.key for saved in context.checkpoints.values() if saved.status is not StepStatus.OPEN
        )
        # The steps within an item of a chunk are passed together with it.
        unseen = (each for each in finished if not {each, each.partition("/")[0]} & context.attempt.steps)
        if skipped := next(unseen, None):
            self.reruns = False
            self.unsafe.append(
                f"{context.task.name} is not safe to resume: it ran step {key!r} without passing the "
                f"finished step {skipped!r}. Its keys and branches must depend only on its arguments and on "
                "the values of its steps."
            )
        return not skipped
