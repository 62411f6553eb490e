"""The part of the ledger's interface that a job's caller uses."""

from typing import Protocol

from celery_resilient.core.identity import Stamp
from celery_resilient.core.records import Finished, Job, Parcel


class Outbox(Protocol):
    def take(self, stamp: Stamp) -> bool:
        """Mark a due job as queued, unless a worker has got there first. The caller publishes it."""

    def hold(self, parcel: Parcel) -> int:
        """Store a job that runs in its caller, or renew it. Return its generation, or 0 if it was taken away.

        It waits under the caller's token, and a worker takes over if it falls due.
        """

    def close(self, finished: Finished) -> None:
        """End a job that its caller holds."""

    def note_finished(self, job: Job, finished: Finished) -> None:
        """Store a job that has ended in its caller without ever being held."""
