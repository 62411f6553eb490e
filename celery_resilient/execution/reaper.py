"""The process that ends the subprocesses of a prefork worker's attempts if the whole worker is killed.

Linux kills the pool's children with their parent, but not what they started, and that would run on beside
the next attempt. The reaper is a shell that waits for the end of a pipe which only the worker holds open.
"""

import logging
import os
import subprocess
import sys

from celery_resilient.execution import subprocesses

logger = logging.getLogger("celery_resilient")

# In the background, so that the worker has no child but its pool's. A worker that stops removes the folder.
_SCRIPT = 'exec 3<&0; (read -r line <&3; test -d "$FOLDER" && exec "$PYTHON" -I -S "$PROGRAM" "$FOLDER") &'


def start(folder: str) -> None:
    """Start the reaper of this process, whose children note their attempts' tags in the folder."""
    if sys.platform != "linux":
        return
    # Not as arguments, by which `pkill -f celery` would find the reaper too.
    paths = {"FOLDER": folder, "PYTHON": sys.executable, "PROGRAM": subprocesses.__file__}
    try:
        shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | paths,
            start_new_session=True,
        )
    except OSError as error:
        logger.warning("If this worker is killed, its jobs' subprocesses will run on: %r", error)
        return
    shell.wait()
    if pipe := shell.stdin:
        # This also keeps the pipe open here for as long as the process lives.
        os.register_at_fork(after_in_child=pipe.close)
