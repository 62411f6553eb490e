"""The Django and Celery project that real workers run in tests. A `Stack` configures it."""
