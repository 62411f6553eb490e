"""A job that was written to a pool child which died before it accepted the job."""

import signal

import psutil

from tests.support.servers import Redis
from tests.support.stack import eventually
from tests.worker import canvas_tasks as tasks
from tests.worker.outcomes import job_in


def test_it_runs_though_the_pool_drops_it_with_the_broker(open_stack):
    with Redis() as broker:
        worker = open_stack(tasks, broker=broker.url).start_worker(concurrency=1)
        [child] = psutil.Process(worker.pid).children()
        child.suspend()
        result = tasks.total_of.delay(1)
        eventually(lambda: f"[{result.id}] received" in worker.log)
        worker.process.send_signal(signal.SIGSTOP)
        child.kill()
        broker.kill()
        worker.process.send_signal(signal.SIGCONT)
        broker.start()
        assert job_in("succeeded", task_id=result.id).crashes == 0
