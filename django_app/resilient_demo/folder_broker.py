"""Kombu's filesystem transport, made safe for several processes.

Kombu creates a file and then fills it. A reader that comes in between finds it empty, and exits.
"""

import time
import uuid
from pathlib import Path
from typing import Any

from kombu.transport import filesystem
from kombu.utils.json import dumps

from celery_resilient.celery.transports import StoringChannel

QUEUE = "resilient-demo"
_EXCHANGES = (QUEUE, "celeryev", "celery.pidbox", "reply.celery.pidbox")


class Channel(StoringChannel, filesystem.Channel):
    def store(self, queue: str, message: dict[str, Any]) -> None:
        draft = Path(self.data_folder_out, f"{time.time_ns()}_{uuid.uuid4()}")
        draft.write_text(dumps(message))
        draft.rename(f"{draft}.{queue}.msg")


class Transport(filesystem.Transport):
    Channel = Channel


def options(folder: Path) -> dict[str, object]:
    messages = str(folder / "messages")
    return {
        "data_folder_in": messages,
        "data_folder_out": messages,
        "control_folder": str(folder / "exchanges"),
        "polling_interval": 0.1,
    }


def create(folder: Path) -> None:
    (folder / "messages").mkdir()
    (folder / "exchanges").mkdir()
    for name in _EXCHANGES:
        (folder / "exchanges" / f"{name}.exchange").write_text("[]")
