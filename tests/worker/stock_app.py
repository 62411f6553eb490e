"""The project as it was before it had this package."""

from celery import Celery

from tests.project import config
from tests.project.journal import note

app = Celery("project", broker=config.read()["celery"]["broker_url"], fixups=[])


@app.task(name="tracked_note")
def tracked(name):
    note(name)
