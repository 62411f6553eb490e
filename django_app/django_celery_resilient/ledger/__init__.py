"""The one implementation of `celery_resilient.ledger`, for PostgreSQL, MySQL, MariaDB and SQLite."""
