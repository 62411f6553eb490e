"""The tasks on stock Celery, hardened as its manual advises."""

from tests.chaos.tasks import declare

declare(
    "stock",
    {
        "acks_late": True,
        "reject_on_worker_lost": True,
        "autoretry_for": (ConnectionError,),
        "max_retries": 9,
        "default_retry_delay": 0.5,
    },
)
