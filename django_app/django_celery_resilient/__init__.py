"""The Django app of celery-resilient: the ledger, its admin and its commands."""
