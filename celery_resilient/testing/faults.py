"""Crashes between a job's steps."""

from celery_resilient.core.decision import Cause
from celery_resilient.core.records import Interruption, StepStatus
from celery_resilient.run import Run
from celery_resilient.worker.simulated import HOSTNAME, Killed

RERUN = "the test runs it again from its saved steps"


class Faults:
    def __init__(self) -> None:
        self.crashes: list[str] = []
        self.reruns = False
        self.unsafe: list[str] = []

    def after_step(self, run: Run, key: str) -> None:
        if getattr(run, "worker", None) != HOSTNAME:
            return  # The step ran in its caller, which a test cannot kill.
        if key in self.crashes:
            self.crashes.remove(key)
            raise Killed(Interruption(Cause.CRASH, f"the test killed it after step {key!r}"))
        if self.reruns and self._follows_its_path(run, key):
            raise Killed(Interruption(Cause.SHUTDOWN, RERUN))

    def _follows_its_path(self, run: Run, key: str) -> bool:
        finished = (saved.key for saved in run.checkpoints.values() if saved.status is not StepStatus.OPEN)
        # The steps within an item of a chunk are passed together with it.
        unseen = (each for each in finished if not {each, each.partition("/")[0]} & run.turn.steps)
        if skipped := next(unseen, None):
            self.reruns = False
            self.unsafe.append(
                f"{run.task.name} is not safe to resume: it ran step {key!r} without passing the finished "
                f"step {skipped!r}. Its keys and branches must depend only on its arguments and on the "
                "values of its steps."
            )
        return not skipped
