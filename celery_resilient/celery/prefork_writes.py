"""Shortcuts in how the prefork pool's event loop hands a job to a child. They change no behaviour."""

import select
from typing import Any

_ATOMIC_WRITE = select.PIPE_BUF


def write_now(pool: Any, hub: Any) -> None:
    """Write the pool's next job to an idle child at once, with the pool's own writer.

    Celery would first add every child's pipe to the poller, wait a round for one to be writable, and remove
    them.
    """
    asynpool = pool._pool
    if len(asynpool.outbound_buffer) != 1 or not (idle := asynpool._all_inqueues - asynpool._busy_workers):
        return
    job = asynpool.outbound_buffer[0]
    header, body, size = job._payload
    if len(header) + size <= _ATOMIC_WRITE:  # One write wakes the child once, where two might wake it twice.
        job._payload = memoryview(bytes(header) + bytes(body)), b"", 0
    hub.consolidate_callback([idle.pop()])


def skip_needless_unregistering(hub: Any) -> None:
    """Keep the loop from making a failing system call for each idle child, in each of its rounds."""
    kombus = hub.remove_writer

    def remove_writer(fd: Any) -> None:
        if not isinstance(fd, int) or fd in hub.writers or fd in hub.consolidate:
            kombus(fd)

    hub.remove_writer = remove_writer
