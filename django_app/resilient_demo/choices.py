"""What the command has chosen, as all of the demo's processes read it."""

import json
import os
from typing import NamedTuple, Self

_VARIABLE = "RESILIENT_DEMO"
HOST = "127.0.0.1"


class Choices(NamedTuple):
    folder: str
    broker: str | None
    database: str | None
    erp_url: str
    flower_url: str
    secret_key: str

    @classmethod
    def read(cls) -> Self:
        return cls(*json.loads(os.environ[_VARIABLE]))

    def export(self) -> None:
        # Another project's variables would outrank our settings, and send the demo's jobs to its broker.
        for name in [name for name in os.environ if name.startswith(("CELERY_", "FLOWER_"))]:
            del os.environ[name]
        os.environ.update({_VARIABLE: json.dumps(self), "DJANGO_SETTINGS_MODULE": "resilient_demo.settings"})
