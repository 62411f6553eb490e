"""The tasks on celery-resilient, with no Celery setting changed."""

from celery_resilient import Policy, ResilientTask
from tests.chaos.tasks import declare

declare(
    "resilient",
    {"base": ResilientTask, "policy": Policy("chaos", delay=0.5)},
    fragile={"policy": Policy("chaos-fragile", delay=0.5, max_crashes=1)},
)
