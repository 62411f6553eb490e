"""A worker's background services. They use the ledger, and nothing of Celery's worker."""
