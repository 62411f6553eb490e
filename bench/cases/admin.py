import statistics
from contextlib import contextmanager

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connections
from django.db.utils import load_backend
from django.test import Client, override_settings
from django.test.utils import CaptureQueriesContext

from bench import history
from bench.lab import Figure, case, seconds_of
from django_celery_resilient.admin.listing import cursor_at
from django_celery_resilient.models import DeadLetter, RetryPolicy
from django_celery_resilient.queries.selection import Position
from tests.support.servers import Postgres

ROOT = "/admin/django_celery_resilient/"
SMALL = 1000

_SHARED = [
    "",
    "task=shop.rare",
    "task=shop.send_order",
    "task=shop.missing",
    "policy=rare",
    "policy=erp&queue=celery&since=3d",
    "queue=slow",
    "partition=tenant-rare",
    "partition=tenant-big",
    "partition=tenant-big&task=shop.deployed_3",
    "partition=tenant-big&task=shop.rare",
    "since=4h",
    "since=5d&until=2d",
    "q=Order 777",
    "q=missing",
    "q={task_id}",
]
_LETTERS = [*_SHARED, "status=all", "status=resolved", "reason=crashed", "reason=exhausted", "kind={kind}"]
_JOBS = [*_SHARED, "state=waiting", "state=running", "state=waiting&waiting_for=error&policy=erp"]
_JOBS += ["waiting_for=snooze", "gate=breaker:erp", "root=one-large-chord"]
PAGES = [
    *("overview/", "overview/?span=7d", "circuit/", "pause/", "pause/add/", "replaybatch/"),
    *("action/", "action/?view=fleet", "retrypolicy/", "retrypolicy/{policy}/change/"),
    *("deadletter/{letter}/change/", "job/{job}/change/", "deadletter/replay/?ids={letter}"),
    *("deadletter/?after={older_letters}", "job/?after={older_jobs}"),
    *(f"deadletter/?{view}{query}" for view in ("", "view=groups&") for query in _LETTERS),
    *(f"job/?{query}" for query in _JOBS),
]


class Site:
    """The admin on a database of its own."""

    def __init__(self, database, size):
        settings = connections.configure_settings({"default": database})["default"]
        self.connection = load_backend(settings["ENGINE"]).DatabaseWrapper(settings, "default")
        self.client = Client()
        with self.in_use():
            call_command("migrate", verbosity=0)
            history.write(self.connection, size)
            self.client.force_login(User.objects.create_superuser("olga"))
            self.names = _names(size)

    @contextmanager
    def in_use(self):
        previous, connections["default"] = connections["default"], self.connection
        try:
            yield
        finally:
            connections["default"] = previous

    def get(self, page):
        with self.in_use():
            assert self.client.get(ROOT + page.format(**self.names)).status_code == 200, page

    def queries(self, page):
        with CaptureQueriesContext(self.connection) as captured:
            self.get(page)
        return len(captured)


def _names(size):
    letter = DeadLetter.objects.get(key=f"order-{size // 2}")
    return {
        "letter": letter.pk,
        "job": letter.job_id,
        "task_id": letter.task_id,
        "kind": letter.kind,
        "policy": RetryPolicy.objects.create(name="erp").pk,
        "older_letters": cursor_at(Position(letter.died_at, letter.pk)),
        "older_jobs": cursor_at(Position(letter.died_at, letter.job_id)),
    }


def compare(small, large, page, rounds):
    """The page's median time on each site. The first request of each warms it."""
    extra_queries = large.queries(page) - small.queries(page)
    times = [
        [seconds_of(lambda site=site: site.get(page), 1) for site in (small, large)] for _ in range(rounds)
    ]
    return *map(statistics.median, zip(*times, strict=True)), extra_queries


def figures(small, large, rounds):
    found = {page: compare(small, large, page, rounds) for page in PAGES}
    ratios = {page: after / before for page, (before, after, _) in found.items()}
    for page in sorted(ratios, key=ratios.get, reverse=True)[:8]:
        detail = f"{found[page][0] * 1000:.0f} ms to {found[page][1] * 1000:.0f} ms"
        yield Figure(page, ratios[page], "x", at_most=3, detail=detail)
    yield Figure(f"median of {len(PAGES)} pages", statistics.median(ratios.values()), "x")
    yield Figure("slowest page", 1000 * max(after for _, after, _ in found.values()), "ms")
    more = [f"{page or 'the overview'} (+{extra})" for page, (*_, extra) in found.items() if extra > 0]
    yield Figure("pages that make more queries", len(more), at_most=0, detail=", ".join(more))


@case
def admin(lab):
    """pages at 1,000,000 letters and 2,000,000 jobs on PostgreSQL, against 1,000 and 2,000"""
    with Postgres() as server, override_settings(ALLOWED_HOSTS=["testserver"]):
        small, large = (
            Site(server.create_database(), size) for size in (SMALL, max(SMALL, lab.size(1_000_000)))
        )
        yield from figures(small, large, 2 * lab.rounds + 1)
