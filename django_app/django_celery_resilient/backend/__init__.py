"""A backend for Django's own task API, `django.tasks`. It needs Django 6."""

from django_celery_resilient.backend.backend import ResilientBackend

__all__ = ["ResilientBackend"]
