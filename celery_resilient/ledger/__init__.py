"""The interface to storage. The Django app implements it, and installs itself here when it loads.

In a worker, every call raises `LedgerUnavailable` while the database cannot be used, and is safe to repeat.
Anywhere else a call runs on the caller's own Django connection, and raises Django's errors.
"""

from dataclasses import dataclass

from celery.exceptions import ImproperlyConfigured

from celery_resilient.ledger import interfaces, workflow_interfaces


class LedgerUnavailable(Exception):
    """The database did not answer in time, or lacks the ledger's tables."""


@dataclass(frozen=True, kw_only=True)
class Ledger:
    storage: interfaces.Storage
    jobs: interfaces.Jobs
    queue: interfaces.Queue
    uniqueness: interfaces.UniqueJobs
    flow: interfaces.Flow
    steps: interfaces.Steps
    signals: workflow_interfaces.Signals
    children: workflow_interfaces.Children
    workflows: workflow_interfaces.Workflows
    cancelling: workflow_interfaces.Cancelling
    gates: interfaces.Gates
    maintenance: interfaces.Maintenance
    fleet: interfaces.Fleet
    controls: interfaces.Controls
    revocations: interfaces.Revocations
    chords: interfaces.Chords


_installed: list[Ledger] = []


def install(implementation: Ledger) -> None:
    _installed[:] = [implementation]


def is_installed() -> bool:
    return bool(_installed)


def ledger() -> Ledger:
    if not _installed:
        raise ImproperlyConfigured(
            'Tracked tasks need their ledger: add "django_celery_resilient" to INSTALLED_APPS, '
            "set DJANGO_SETTINGS_MODULE before the Celery app is created, and run `manage.py migrate`."
        )
    return _installed[0]
