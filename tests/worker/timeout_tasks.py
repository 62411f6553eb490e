"""Bodies that overrun in each way that a body can."""

import asyncio
import ctypes
import os
import socket
import time
from contextlib import suppress

from celery import shared_task

from celery_resilient import Policy, ResilientTask, TrackedTask
from tests.project.journal import note, read

TIMEOUT = 0.5
BRIEF = Policy("brief", timeout=TIMEOUT, max_attempts=2, delay=0)
ONCE = Policy("once", timeout=TIMEOUT, on_timeout="dead_letter")
UNTIMED = Policy("untimed", max_attempts=2, delay=0)
PATIENT = Policy("unhurried", timeout=60)


def _loop(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def _wait_on_socket(seconds):
    near, far = socket.socketpair()
    with near, far:
        near.settimeout(seconds)
        near.recv(1)


def _call_c(seconds):
    ctypes.PyDLL(None).sleep(seconds)  # It keeps the GIL, as a regular expression does.
    _loop(0.5)


WAYS = {"loop": _loop, "sleep": time.sleep, "socket": _wait_on_socket, "C": _call_c}


def _overrun(name, way, seconds):
    others = [run.pid for run in read(name) if run.pid != os.getpid()]
    note(name, overlaps=len(read(name)) > len(read(f"{name} stopped")) and any(map(_lives, others)))
    try:
        with suppress(Exception):
            WAYS[way](seconds)
        note(f"{name} went on")
    finally:
        note(f"{name} stopped")


def _lives(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


twice = shared_task(base=ResilientTask, policy=BRIEF, name="twice")(_overrun)
once = shared_task(base=ResilientTask, policy=ONCE, name="once")(_overrun)
hard = shared_task(base=ResilientTask, policy=UNTIMED, time_limit=1, name="hard")(_overrun)
hard_tracked = shared_task(base=TrackedTask, time_limit=1, acks_late=True, name="hard_tracked")(_overrun)
patient = shared_task(base=ResilientTask, policy=PATIENT, time_limit=0.3, name="patient")(_overrun)


@shared_task(base=ResilientTask, policy=BRIEF)
async def awaiting(name):
    note(name)
    try:
        await asyncio.sleep(600)
    finally:
        note(f"{name} stopped")


@shared_task(base=ResilientTask, policy=UNTIMED, soft_time_limit=1, time_limit=60)
def soft(name):
    note(name)
    time.sleep(600)


@shared_task(base=TrackedTask, soft_time_limit=1)
def soft_tracked(name):
    note(name)
    time.sleep(600)
