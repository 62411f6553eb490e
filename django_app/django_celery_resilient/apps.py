from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _


class ResilientConfig(AppConfig):
    name = "django_celery_resilient"
    verbose_name = _("Resilient tasks")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from celery_resilient.ledger import install
        from django_celery_resilient import checks
        from django_celery_resilient.assembly import LEDGER

        install(LEDGER)
        checks.register()
