"""Runs a program under a keeper process, which ends it if its owner dies without doing so.

A killed test process runs no clean-up, so someone else has to. The keeper is this file, run as a script.
"""

import contextlib
import os
import pwd
import shutil
import subprocess
import sys
import time

import psutil

STOP_TIMEOUT = 30


def unprivileged():
    """Return the `subprocess` options that give up root, which several servers refuse to run as."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class KeptProcess:
    def __init__(self, command, *, directory, env, log):
        # -P: the modules beside this one must not shadow installed packages.
        keeper = [sys.executable, "-P", __file__, str(os.getpid()), str(directory), *map(str, command)]
        with log.open("ab") as output:
            self._keeper = psutil.Popen(
                keeper,
                cwd=directory,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the owner, which then stops things in order.
            )

    @property
    def running(self):
        return self._keeper.poll() is None

    def stop(self, stop_signal):
        if self.running:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                for program in self._keeper.children():
                    program.send_signal(stop_signal)
                self._keeper.wait(STOP_TIMEOUT)
        self.kill()

    def kill(self):
        # Repeated, because a keeper that is still starting has no child yet.
        while self.running:
            kill_descendants(self._keeper)
            time.sleep(0.01)


def kill_descendants(root):
    """SIGKILL everything below `root`. A process group would miss PostgreSQL's backends."""
    frozen = freeze_descendants(root)
    for process in frozen:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for process in frozen:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)


def freeze_descendants(root):
    """Suspend the whole tree, so that nothing forks or tidies up while it is being killed."""
    frozen = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        while found := set(root.children(recursive=True)) - frozen:
            frozen |= found
            for process in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
    return frozen


def keep(owner, directory, command):
    program = subprocess.Popen(command, **unprivileged())
    while os.getppid() == owner:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return program.wait(0.25)

    kill_descendants(psutil.Process())
    shutil.rmtree(directory, ignore_errors=True)
    return program.wait()


if __name__ == "__main__":
    sys.exit(keep(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
