"""Finding and ending the processes that an attempt started, on Linux.

Before each attempt, a prefork child writes a new number, its tag, into its soft `RLIMIT_LOCKS`. Linux has
not enforced that limit since 2.4.25, and every descendant inherits it: through a shell, a new session, an
empty environment and the death of its parent. A process group would do the same, but would take the child
out of reach of the signals that a terminal or a service manager sends to the worker's group.

The reaper runs this file as a script, so it imports only the standard library.
"""

import os
import resource
import secrets
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

TAG_SIZE = 8
"""The bytes at the start of a child's file that hold the first tag of its running attempt, or 0."""

_RLIMIT_LOCKS = 10
_TAGS_PER_PROCESS = 2**36
_TERMINATING_TAKES = 1.0
_DYING_TAKES = 1.0


class Tags:
    """The rising tags of one process, from a block of its own."""

    def __init__(self) -> None:
        self._last = (1 + secrets.randbelow(2**26)) * _TAGS_PER_PROCESS

    def advance(self) -> int:
        """Give a new tag to the processes that are started from now on, and return it."""
        self._last += 1
        if sys.platform == "linux":
            with suppress(OSError, ValueError):  # A sandbox may forbid it.
                resource.setrlimit(_RLIMIT_LOCKS, (self._last, resource.RLIM_INFINITY))
        return self._last


def since(tag: int) -> range:
    """The tag, and all later ones of the same process."""
    return range(tag, (tag // _TAGS_PER_PROCESS + 1) * _TAGS_PER_PROCESS)


def end(tags: range) -> None:
    """Send SIGTERM to the processes with these tags, then SIGKILL, and wait until they have gone."""
    if not (found := _tagged(tags)):
        return
    _signal_together(found, signal.SIGTERM)
    kill_at = time.monotonic() + _TERMINATING_TAKES
    while (found := _tagged(tags)) and time.monotonic() < kill_at + _DYING_TAKES:
        if time.monotonic() >= kill_at:
            _signal_together(found, signal.SIGKILL)
        time.sleep(0.02)


def end_noted(child_file: bytes) -> None:
    """End the processes of the attempt that a dead child was running, given the content of its file."""
    if tag := int.from_bytes(child_file[:TAG_SIZE], sys.byteorder):
        end(since(tag))


def _reap(folder: Path) -> None:
    """End the processes of all the attempts of a dead worker side by side, and remove its folder."""
    files = [path.read_bytes() for path in folder.iterdir()]
    with ThreadPoolExecutor(len(files) or 1) as threads:
        threads.map(end_noted, files)
    shutil.rmtree(folder)


def _signal_together(pids: list[int], number: int) -> None:
    """All are stopped first, or a shell would see one command end and start the next."""
    for each in (signal.SIGSTOP, number, signal.SIGCONT):
        for pid in pids:
            with suppress(OSError):
                os.kill(pid, each)


def _tagged(tags: range) -> list[int]:
    if sys.platform != "linux":
        return []
    pids = (int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit())
    return [pid for pid in pids if pid != os.getpid() and _lives_with_tag(pid, tags)]


def _lives_with_tag(pid: int, tags: range) -> bool:
    try:
        if resource.prlimit(pid, _RLIMIT_LOCKS)[0] not in tags:
            return False
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    except OSError:  # It has gone, or is another user's.
        return False


if __name__ == "__main__":
    _reap(Path(sys.argv[1]))
