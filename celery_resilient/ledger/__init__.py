"""The interface to storage. The Django app implements it, and installs itself here when it loads.

Every call raises `LedgerUnavailable` while the database cannot be reached, and is safe to repeat.
"""

from dataclasses import dataclass

from celery.exceptions import ImproperlyConfigured

from celery_resilient.ledger import interfaces
from celery_resilient.ledger.outbox import Outbox


class LedgerUnavailable(Exception):
    """The database did not answer."""


@dataclass(frozen=True, kw_only=True)
class Ledger:
    storage: interfaces.Storage
    intake: interfaces.Intake
    jobs: interfaces.Jobs
    steps: interfaces.Steps
    gates: interfaces.Gates
    timers: interfaces.Timers
    fleet: interfaces.Fleet
    controls: interfaces.Controls
    revocations: interfaces.Revocations
    chords: interfaces.Chords
    outbox: Outbox


_installed: list[Ledger] = []


def install(implementation: Ledger) -> None:
    _installed[:] = [implementation]


def ledger() -> Ledger:
    if not _installed:
        raise ImproperlyConfigured(
            'Tracked tasks need their ledger: add "django_celery_resilient" to INSTALLED_APPS, '
            "set DJANGO_SETTINGS_MODULE before the Celery app is created, and run `manage.py migrate`."
        )
    return _installed[0]
