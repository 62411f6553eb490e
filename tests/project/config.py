"""What the stack has chosen, as its processes read it."""

import json
import os

from celery import Celery

VARIABLE = "RESILIENT_TEST_STACK"


def read():
    return json.loads(os.environ[VARIABLE])


def make_app(config):
    app = Celery("project", task_cls=config["task_cls"], include=config["modules"])
    app.conf.update(config["celery"])
    return app
