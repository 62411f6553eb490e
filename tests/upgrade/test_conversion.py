"""The rows of the release that its workers leave only for a moment, and so are written here."""

import uuid

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from celery_resilient.core.message import Message
from celery_resilient.core.records import Labels
from django_celery_resilient import times
from django_celery_resilient.migrations import _queue_of_record as steps
from django_celery_resilient.models import Attempt, Job, ReplayBatch

APP = "django_celery_resilient"

CASES = {
    "backed up": ({"state": "queued", "generation": 0, "waiting_for": "requeue"}, ("queued", None, None)),
    "retry in the broker": ({"state": "queued", "waiting_for": "error"}, ("waiting", "error", None)),
    "in its caller": ({"state": "waiting", "waiting_for": "crash", "token": "t"}, ("inline", None, None)),
    "caller died": ({"state": "queued", "waiting_for": "crash", "token": "t"}, ("waiting", "crash", None)),
    "caller held": (
        {"state": "held", "waiting_for": "pause", "gate": "g", "token": "t"},
        ("held", "pause", None),
    ),
    "backend away": (
        {"state": "waiting", "waiting_for": "telling", "ending": "dead"},
        ("unnotified", None, "dead"),
    ),
    "told in the broker": ({"state": "queued", "ending": "succeeded"}, ("unnotified", None, "succeeded")),
    "damaged": ({"state": "waiting", "message": b"?"}, ("waiting", "eta", None)),
    "discarded": ({"state": "discarded", "waiting_for": "error", "due_at": None}, ("discarded", None, None)),
}


def test_rare_rows_are_carried_forward_and_unfinished_ones_forbid_going_back(transactional_db, monkeypatch):
    monkeypatch.setattr(steps, "_PAGE", 2)
    call_command("migrate", APP, "0001", verbosity=0)
    try:
        old, now = MigrationLoader(connection).project_state((APP, "0001_initial")).apps, times.now()
        message = Message({}, {"priority": 6}, b"[[], {}, {}]", "application/json", "utf-8", "q").pack()
        usual = {"app": "shop", "task_name": "t", "queue": "q", "message": message, "generation": 2}
        usual |= dict.fromkeys(("due_at", "created_at", "updated_at"), now)
        for name, (columns, _) in CASES.items():
            job = old.get_model(APP, "Job").objects.create(id=uuid.uuid4(), task_id=name, **usual | columns)
            job.attempts.create(number=1, cause="telling", started_at=now, ended_at=now)
        old.get_model(APP, "ReplayBatch").objects.create(
            filters={"waiting_for": "error,telling"}, total=1, as_of=now
        )
    finally:
        call_command("migrate", APP, verbosity=0)

    found = {job.task_id: (job.state, job.waiting_for, job.outcome) for job in Job.objects.all()}
    assert found == {name: expected for name, (_, expected) in CASES.items()}
    lanes = Job.objects.exclude(task_id__in=("damaged", "discarded")).values_list("lane", "recorded_attempts")
    assert set(lanes) == {(Labels("shop", "", "t", "q", priority=6).lane, 1)}
    assert set(Attempt.objects.values_list("cause", flat=True)) == {"notify"}
    assert ReplayBatch.objects.get().filters == {"waiting_for": "error,notify"}
    try:
        with pytest.raises(CommandError, match="8 jobs are unfinished"):
            call_command("migrate", APP, "0001", verbosity=0)
    finally:
        call_command("migrate", APP, verbosity=0)
