"""The project's tasks, in a process that is no worker and so may not have imported them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from celery import Celery, Task, current_app
from django.urls import get_script_prefix, set_script_prefix

_SKIP_CHECKS = "CELERY_SKIP_CHECKS"


def loaded_app() -> Celery:
    """The project's Celery app, with its task modules imported as a worker imports them."""
    return _loaded(current_app.loader.app)


def project_tasks() -> list[Task]:
    """All but Celery's own, in order of name."""
    return [task for name, task in sorted(loaded_app().tasks.items()) if not name.startswith("celery.")]


@cache
def _loaded(app: Celery) -> Celery:
    with _django_undisturbed():
        app.loader.import_default_modules()
    return app


@contextmanager
def _django_undisturbed() -> Iterator[None]:
    """Keep the URL prefix, and skip Celery's run of Django's checks, in the block.

    Celery sets Django up again, forgetting the request's URL prefix, and runs checks that call us.
    """
    prefix, skipping = get_script_prefix(), os.environ.get(_SKIP_CHECKS)
    os.environ[_SKIP_CHECKS] = "1"
    try:
        yield
    finally:
        set_script_prefix(prefix)
        if skipping is None:
            os.environ.pop(_SKIP_CHECKS, None)
        else:
            os.environ[_SKIP_CHECKS] = skipping
