"""The shop's Celery app. celery-resilient needs nothing here."""

from celery import Celery

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
app.autodiscover_tasks(["resilient_demo"], "webhooks")
app.set_default()  # For the web server's threads.
