"""The transaction of an atomic step whose job has no ledger: in eager mode, or called as a function."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from celery_resilient.ledger import ledger

_NO_DATABASE = (ImproperlyConfigured, AssertionError, RuntimeError)
"""What connecting raises with no DATABASES, in a `SimpleTestCase`, and under pytest-django's blocker."""


@contextmanager
def atomic() -> Iterator[None]:
    """A transaction on the database that a worker would use. Without a database there is nothing to undo."""
    has_app = apps.ready and apps.is_installed("django_celery_resilient")
    with ExitStack() as stack:
        with suppress(*_NO_DATABASE):
            stack.enter_context(transaction.atomic(ledger().storage.alias() if has_app else None))
        yield
