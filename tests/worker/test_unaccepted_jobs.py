"""A job that was written to a pool child which died before it accepted the job."""

import signal

import psutil
import pytest

from tests.project.journal import read
from tests.support.servers import Redis
from tests.support.stack import eventually
from tests.worker import fault_tasks as tasks
from tests.worker.outcomes import job_in


@pytest.mark.parametrize("first", ["child", "broker"])
def test_it_runs_once_though_the_pool_drops_it_with_the_broker(open_stack, first):
    with Redis() as broker:
        worker = open_stack(tasks, broker=broker.url).start_worker(concurrency=1)
        [child] = psutil.Process(worker.pid).children()
        child.suspend()
        result = tasks.quick.delay("unaccepted")
        eventually(lambda: f"[{result.id}] received" in worker.log)
        worker.process.send_signal(signal.SIGSTOP)
        for each in (child, broker) if first == "child" else (broker, child):
            each.kill()
        eventually(lambda: child.status() == psutil.STATUS_ZOMBIE)
        worker.process.send_signal(signal.SIGCONT)
        broker.start()
        assert job_in("succeeded", task_id=result.id).crashes == 0
        job_in("succeeded", task_id=tasks.quick.delay("behind it").id)
        assert len(read("unaccepted")) == 1
