"""When a worker looks again at a lane whose jobs wait for a limit or for their turns."""

from celery_resilient.core import clock
from celery_resilient.core.records import Lane

_LOOK_AGAIN = 0.1
_LOOKING_SHARE, _MOST_LOOKING_SHARE = 0.1, 0.5
"""The share of its time that a worker spends on a blocked lane: unprompted, and however often it is prompted."""


class BlockedLanes:
    """Another worker's job may end at any moment, so a blocked lane is looked at several times a second."""

    def __init__(self) -> None:
        self._until: dict[Lane, float] = {}
        self._earliest: dict[Lane, float] = {}

    def until(self, lane: Lane) -> float:
        return self._until.get(lane, 0)

    def note(self, lane: Lane, more_at: float, took: float) -> None:
        """Take in a look that `took` so many seconds, and found that the lane has no more before `more_at`."""
        now = clock.now()
        if more_at <= now:
            self._until.pop(lane, None)
            return
        self._until[lane] = min(more_at, now + max(_LOOK_AGAIN, took / _LOOKING_SHARE))
        self._earliest[lane] = now + took / _MOST_LOOKING_SHARE - took

    def may_have_opened(self, lane: Lane | None = None) -> None:
        """Look soon at a lane that has gained a job, or at all of them because a job has ended."""
        for each in self._until.keys() & {lane} if lane else tuple(self._until):
            self._until[each] = min(self._until[each], self._earliest[each])
