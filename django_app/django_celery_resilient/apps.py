from django.apps import AppConfig
from django.core.signals import setting_changed
from django.utils.translation import gettext_lazy as _

from celery_resilient.core import encryption
from django_celery_resilient import conf


class ResilientConfig(AppConfig):
    name = "django_celery_resilient"
    verbose_name = _("Resilient tasks")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from celery_resilient.ledger import install
        from django_celery_resilient import checks
        from django_celery_resilient.assembly import LEDGER, OPERATIONS
        from django_celery_resilient.models import querysets

        install(LEDGER)
        querysets.register(OPERATIONS)
        checks.register()
        _reread_keys()
        setting_changed.connect(_reread_keys)


def _reread_keys(**_kwargs: object) -> None:
    encryption.configure(conf.encryption_keys)
