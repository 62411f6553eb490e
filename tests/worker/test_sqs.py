"""Amazon SQS, played by moto on a loopback port."""

import os
import signal
from unittest import mock

import boto3
import pytest
from moto.server import ThreadedMotoServer

from django_celery_resilient.models import Job
from tests.project import journal
from tests.support.servers.base import HOST, free_port
from tests.support.stack import eventually
from tests.worker import routed_tasks as tasks

# With these, boto looks for no credentials or settings anywhere else.
AWS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": HOST,
}


@pytest.fixture(scope="module")
def sqs():
    port = free_port()
    server, endpoint = ThreadedMotoServer(HOST, port, verbose=False), f"http://{HOST}:{port}"
    server.start()
    with mock.patch.dict(os.environ, AWS | {"AWS_ENDPOINT_URL": endpoint}):
        yield boto3.client("sqs", endpoint_url=endpoint), f"sqs://dummy:dummy@{HOST}:{port}"
    server.stop()


@pytest.fixture(scope="module")
def stack(sqs, open_shared_stack):
    options = {"is_secure": False, "region": "us-east-1", "wait_time_seconds": 1, "polling_interval": 0.1}
    stack = open_shared_stack(tasks, broker=sqs[1], celery={"broker_transport_options": options})
    stack.worker = stack.start_worker("-Q", "celery,ordered.fifo")
    return stack


def runs(name):
    return len(journal.read(name))


def is_empty(client, queue):
    url = client.get_queue_url(QueueName=queue)["QueueUrl"]
    found = client.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
    return found["ApproximateNumberOfMessages"] == found["ApproximateNumberOfMessagesNotVisible"] == "0"


def test_jobs_run_and_retry_and_their_messages_are_deleted(stack, sqs):
    sent = [tasks.resilient.delay("retried", failures=2), tasks.tracked.delay("tracked")]
    sent.append(tasks.tracked.apply_async(("timer",), countdown=0.5))
    done = Job.objects.filter(task_id__in=[each.id for each in sent], state="succeeded")
    eventually(lambda: done.count() == 3)
    assert [runs(name) for name in ("retried", "tracked", "timer")] == [3, 1, 1]
    eventually(lambda: is_empty(sqs[0], "celery"))


def test_a_redelivered_message_without_a_job_id_is_one_job(stack, sqs):
    """The first worker stores the message, and SQS delivers it again because its ack never arrives."""
    client = sqs[0]
    with mock.patch("celery_resilient.sending.job_ids.tracked_names", set()):
        sent = stack.app.send_task("routed.tracked", ("redelivered",), queue="lossy")
    url = client.get_queue_url(QueueName="lossy")["QueueUrl"]
    client.set_queue_attributes(QueueUrl=url, Attributes={"VisibilityTimeout": "1"})
    stack.start_worker("-Q", "lossy", "-I", "tests.worker.lost_acks")
    eventually(lambda: runs("lost ack") >= 3)
    eventually(lambda: Job.objects.get(task_id=sent.id).state == "succeeded")
    assert runs("redelivered") == 1


def test_a_fifo_queue_gets_its_jobs_through_the_broker_and_retries_them_in_the_ledger(stack, sqs):
    fifo = {"queue": "ordered.fifo", "MessageGroupId": "shop"}
    stack.worker.signal_all(signal.SIGSTOP)  # Unlike SQS, moto forgets a message's id once it is deleted.
    for _ in range(2):  # SQS drops the second.
        tasks.resilient.apply_async(("fifo", 1), MessageDeduplicationId="once", **fifo)
    stack.worker.signal_all(signal.SIGCONT)
    tasks.resilient.apply_async_on_commit(("fifo timer",), countdown=0.5, **fifo)
    states = Job.objects.filter(queue="ordered.fifo").order_by("state").values_list("state", flat=True)
    eventually(lambda: list(states.all()) == ["published", "succeeded", "succeeded"])
    eventually(lambda: is_empty(sqs[0], "ordered.fifo"))
    assert (runs("fifo"), runs("fifo timer")) == (2, 1)
