"""Shortcuts in how the prefork pool's event loop writes a job to a child. `pipelining` uses them too."""

import select
from typing import Any

from kombu.utils.eventio import READ

_ATOMIC_WRITE = select.PIPE_BUF


def write_now(pool: Any, hub: Any) -> None:
    """Write the pool's next job to an idle child at once, with the pool's own writer.

    Celery would first add every child's pipe to the poller, wait a round for one to be writable, and remove
    them.
    """
    asynpool = pool._pool
    if len(asynpool.outbound_buffer) == 1 and (idle := asynpool._all_inqueues - asynpool._busy_workers):
        write_to(idle.pop(), asynpool, hub)


def write_to(pipe: int, asynpool: Any, hub: Any) -> None:
    """Write the pool's next job to the child at that pipe, which the pool must take to be idle."""
    job = asynpool.outbound_buffer[0]
    header, body, size = job._payload
    if len(header) + size <= _ATOMIC_WRITE:  # One write wakes the child once, where two might wake it twice.
        job._payload = memoryview(bytes(header) + bytes(body)), b"", 0
    hub.consolidate_callback([pipe])


def skip_needless_registering(hub: Any) -> None:
    """Keep the loop from making failing system calls for each child and socket, in each of its rounds."""
    kombus_add, kombus_remove = hub.add, hub.remove_writer

    def add(fd: Any, callback: Any, flags: int, args: Any = (), consolidate: bool = False) -> None:
        if not (flags & READ and hub.readers.get(fd) == (callback, args)):
            kombus_add(fd, callback, flags, args, consolidate)

    def remove_writer(fd: Any) -> None:
        if not isinstance(fd, int) or fd in hub.writers or fd in hub.consolidate:
            kombus_remove(fd)

    hub.add, hub.remove_writer = add, remove_writer
