"""Without USE_TZ the ledger has local times, of which one hour comes twice in autumn."""

from datetime import UTC, datetime

from celery_resilient.core import clock
from tests.project.journal import read
from tests.worker import shifted_tasks as tasks
from tests.worker.faults import job_of

CHANGE = datetime(2099, 11, 1, 6, tzinfo=UTC).timestamp()  # 02:00 becomes 01:00 in New York.


def test_a_job_is_neither_late_nor_early_as_the_clocks_go_back(open_stack):
    stack = open_stack(tasks, django={"USE_TZ": False, "TIME_ZONE": "America/New_York"})
    tasks.set_clock(CHANGE - 7200)
    due = {"01:30": CHANGE - 1800, "01:59": CHANGE - 60, "01:10 again": CHANGE + 600}
    with clock.replaced(tasks.shifted_time):
        results = [tasks.notes.at(datetime.fromtimestamp(moment, UTC), name) for name, moment in due.items()]
    stack.start_worker(pool="solo")
    for count, (result, moment) in enumerate(zip(results, due.values(), strict=True), 1):
        tasks.set_clock(moment + 61)
        job_of(result, "succeeded", timeout=20)
        assert [run.job for run in read("ran")] == list(due)[:count]
