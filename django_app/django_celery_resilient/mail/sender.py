"""Sends the alerts from one worker at a time, within a limit on mails an hour."""

import logging
import threading
from collections.abc import Sequence
from datetime import datetime

from django.conf import settings
from django.core.mail import mail_admins
from django.db import connections

from django_celery_resilient import conf, times
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import BATCH
from django_celery_resilient.mail import alerts, messages
from django_celery_resilient.models import SentAlert

logger = logging.getLogger("celery_resilient")

MAILS_AN_HOUR = 10
"""Beyond these, all that is new goes into one summary every quarter of an hour."""

_BETWEEN_ROUNDS, _BETWEEN_SUMMARIES, _AFTER_FAILURE = 5, 900, 300
_LATE_COMMITS = 60
"""Each round looks back this far before the last, for rows that were committed late or by a slow clock."""
_FIRST_LOOK_BACK = 3600

# Until the first round has made the cursor row, any worker's start stands for "now".
NEXT_DUE = f"""SELECT CASE WHEN COUNT(*) = 0 THEN (SELECT MIN("started_at") FROM "resilient_worker") ELSE MIN(
        CASE WHEN (SELECT MAX("died_at") FROM "resilient_dead_letter" WHERE "status" = 'open') > "noted_at"
            OR (SELECT MAX("changed_at") FROM "resilient_circuit" WHERE "state" = 'open') > "noted_at"
        THEN "due_at" END
    ) END FROM "resilient_sent_alert" WHERE "topic" = '{SentAlert.PLACE}'"""

# Nothing is written when a queue loses its last worker, so workers take turns to look.
QUEUES_NEXT_DUE = f"""SELECT COALESCE(MIN("due_at"), (SELECT MIN("started_at") FROM "resilient_worker"))
    FROM "resilient_sent_alert" WHERE "topic" = '{SentAlert.QUEUES}'"""
_BETWEEN_LOOKS_AT_QUEUES = 60

_SENDER = "resilient-mail"


def is_wanted() -> bool:
    try:
        return bool(settings.ADMINS) and conf.mail()
    except ValueError:  # The system checks report it. It must not stop the agenda that asks.
        return True


def attend() -> None:
    # A mail server may take for ever to answer, and the calling thread has dead workers' jobs to recover.
    if (since := _claim_round()) and not any(thread.name == _SENDER for thread in threading.enumerate()):
        threading.Thread(target=_run_round_logging_errors, args=(since,), name=_SENDER, daemon=True).start()


def look_at_queues() -> None:
    """Start a round if a queue has due jobs and no worker, and no recent mail says so."""
    with session() as db:
        now = {"noted_at": times.now(), "due_at": times.now()}
        cursor, _ = db.rows(SentAlert).get_or_create(now, topic=SentAlert.QUEUES)
        turn = db.rows(SentAlert).filter(pk=cursor.pk, due_at__lte=times.now())
        is_news = turn.update(due_at=times.now(_BETWEEN_LOOKS_AT_QUEUES)) and alerts.unserved_queues(db)
    if is_news:
        attend()


def _claim_round() -> datetime | None:
    """Claim the next round for this worker, and return the time from which to look for alerts."""
    with session() as db:
        first = {"noted_at": times.now(-_FIRST_LOOK_BACK), "due_at": times.now()}
        cursor, _ = db.rows(SentAlert).get_or_create(first, topic=SentAlert.PLACE)
        turn = db.rows(SentAlert).filter(pk=cursor.pk, due_at__lte=times.now())
        return cursor.noted_at if turn.update(due_at=times.now(_AFTER_FAILURE)) else None


def _run_round_logging_errors(since: datetime) -> None:
    try:
        _round(since)
    except Exception:
        logger.exception("The mail to ADMINS failed, and will be tried again in five minutes")
    finally:
        connections.close_all()


def _round(since: datetime) -> None:
    looked_to = times.now(-_LATE_COMMITS)
    with session() as db:
        items = alerts.since(db, since)
        sent = db.rows(SentAlert).filter(noted_at__gt=times.now(-3600), due_at=None).count()
    room = max(MAILS_AN_HOUR - sent, 0)
    for item in items[:room]:
        _send(messages.single(item), [item])
    if rest := items[room:]:
        _send(messages.summary(rest), rest)
    with session() as db:
        again = times.now(_BETWEEN_SUMMARIES if rest else _BETWEEN_ROUNDS)
        db.rows(SentAlert).filter(pk=SentAlert.PLACE).update(noted_at=looked_to, due_at=again)


def _send(mail: messages.Mail, items: Sequence[alerts.Alert]) -> None:
    mail_admins(mail.subject, mail.body)
    with session() as db, db.atomic():
        for start in range(0, len(items), BATCH):
            topics = [item.topic for item in items[start : start + BATCH]]
            db.rows(SentAlert).filter(pk__in=topics).delete()
            db.rows(SentAlert).bulk_create(SentAlert(topic=topic, noted_at=times.now()) for topic in topics)
