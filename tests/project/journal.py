"""A record that jobs keep of themselves in a file, independent of the ledger."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

from tests.project import config


def note(name, **fields):
    """Append a record, and return how many of that name there now are."""
    record = {"name": name, "time": time.time(), "pid": os.getpid(), **fields}
    with _path().open("a") as journal:
        journal.write(json.dumps(record, default=repr) + "\n")
    return len(read(name))


def read(name):
    start = json.dumps({"name": name})[:-1] + ","
    lines = _path().read_text().splitlines(keepends=True) if _path().exists() else []
    return [
        SimpleNamespace(**json.loads(line)) for line in lines if line.startswith(start) and line[-1] == "\n"
    ]


def _path():
    return Path(config.read()["folder"], "journal")
