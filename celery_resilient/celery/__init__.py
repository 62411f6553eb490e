"""What depends on the internals of Celery and Kombu."""
