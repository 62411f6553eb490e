"""Another Celery app of the same project: the same database, and a broker of its own."""

import os

from celery import Celery

app = Celery("second", broker=os.environ["SECOND_BROKER"], include=["tests.worker.identity_tasks"])
