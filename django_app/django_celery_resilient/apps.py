from importlib import import_module

from django.apps import AppConfig
from django.conf import settings
from django.core.signals import setting_changed
from django.utils.translation import gettext_lazy as _

from celery_resilient.core import encryption
from django_celery_resilient import conf

_TASK_BACKEND = "django_celery_resilient.backend.ResilientBackend"


class ResilientConfig(AppConfig):
    name = "django_celery_resilient"
    verbose_name = _("Resilient tasks")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from celery_resilient.ledger import install
        from django_celery_resilient import checks, tenants
        from django_celery_resilient.assembly import LEDGER, OPERATIONS
        from django_celery_resilient.models import lookups, querysets

        install(LEDGER)
        lookups.register()
        querysets.register(OPERATIONS)
        checks.register()
        tenants.install(self)
        _reread_keys()
        setting_changed.connect(_reread_keys)
        for alias, params in getattr(settings, "TASKS", {}).items():
            if params.get("BACKEND") == _TASK_BACKEND:
                import_module("django.tasks").task_backends[alias].discover()


def _reread_keys(**_kwargs: object) -> None:
    encryption.configure(conf.encryption_keys)
