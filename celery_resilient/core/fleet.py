"""What the ledger knows of workers, and of the jobs that are on them."""

from typing import NamedTuple


class WorkerInfo(NamedTuple):
    """What a worker's heartbeat tells the fleet."""

    id: str
    app: str
    hostname: str
    slots: int
    queues: tuple[str, ...]
    tasks: tuple[str, ...]
    key_ids: tuple[str, ...] = ()
    """Those of its encryption keys."""


class OrphanedJob(NamedTuple):
    """A job that is on a worker which may no longer be working on it."""

    id: str
    token: str
    worker: str
    task_name: str
    task_id: str
    state: str
