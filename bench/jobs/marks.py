"""Each run of a job appends one timestamp to a file, which costs every contender the same."""

import os
import struct
import time
from array import array
from functools import cache
from pathlib import Path

from tests.project import config


def mark(value=None, name="done"):
    os.write(_opened(name, os.getpid()), struct.pack("d", time.time() if value is None else value))


def count(name="done"):
    return path(name).stat().st_size // 8 if path(name).exists() else 0


def read(name="done"):
    return sorted(array("d", path(name).read_bytes()[: 8 * count(name)])) if count(name) else []


def path(name):
    return Path(config.read()["folder"], f"{name}.marks")


@cache
def _opened(name, pid):
    return os.open(path(name), os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def call_vendor(tenant):
    """A service that refuses a tenant for as long as the case keeps that tenant's outage file."""
    if path(f"outage-{tenant}").exists():
        mark(name="refused")
        raise ConnectionRefusedError
    mark()
