"""Writing to the ledger as part of the caller's transaction."""

import warnings
from collections.abc import Callable
from functools import partial

from django.db import DEFAULT_DB_ALIAS, transaction

from celery_resilient.ledger import ledger


def write(change: Callable[[], object]) -> None:
    """Change the ledger in the caller's transaction or, if that is on another database, after its commit."""
    storage = ledger().storage
    if other := _foreign_transaction():
        warnings.warn(
            f"The ledger is on database {storage.alias()!r} and the transaction on {other!r}, so the two "
            "cannot be atomic. The job is stored after the commit, and is lost if the process dies first.",
            RuntimeWarning,
            stacklevel=1,
        )
        transaction.on_commit(partial(write, change), other)
        return
    with storage.joined():
        change()


def _foreign_transaction() -> str | None:
    """The alias of the caller's transaction, if the ledger cannot join it."""
    storage = ledger().storage
    aliases = storage.open_transactions()
    own = (alias for alias in (DEFAULT_DB_ALIAS, storage.alias(), *aliases) if alias in aliases)
    return None if (first := next(own, None)) == storage.alias() else first
