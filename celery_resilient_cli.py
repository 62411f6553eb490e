"""Makes `celery purge` reach the ledger.

That command imports none of a project's tasks, so Celery loads this module through an entry point. It does so
for every command, which is why the module is outside the package and imports it only for a purge.
"""

import os
from typing import Any

import click
from celery.bin.purge import purge

_purge_broker = purge.callback


def _purge_broker_and_ledger(**options: Any) -> None:
    _purge_broker(**options)
    if not os.environ.get("DJANGO_SETTINGS_MODULE"):
        return

    import django
    from django.db import Error

    from celery_resilient.celery import purging

    django.setup()
    app = click.get_current_context().obj.app
    queues = set(options["queues"] or app.amqp.queues) - set(options["exclude_queues"] or ())
    try:
        _, report = purging.purge(app, queues)
    except Error as error:
        raise click.ClickException(
            f"The ledger was not purged, so its jobs will still run: {error}"
        ) from error
    if report:
        click.echo(report)


purge.callback = _purge_broker_and_ledger
