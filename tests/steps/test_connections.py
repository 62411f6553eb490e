"""The connection on which a body or step works when no worker runs it."""

import pytest
from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group
from django.db import connections

from celery_resilient import StepFailed, TransientError, step
from tests.steps import scripted
from tests.steps.scripted import Service, task


async def adds_a_group():
    await Group.objects.acreate(name="added")
    return await Group.objects.acount()


async def in_a_helper():
    return await sync_to_async(lambda: step.run("a", adds_a_group))()


@pytest.mark.parametrize(
    "body",
    [adds_a_group, lambda: step.run("a", adds_a_group), lambda: step.arun("a", adds_a_group), in_a_helper],
    ids=["body", "step", "awaited step", "step in sync_to_async"],
)
@pytest.mark.timeout(30)
def test_async_code_works_in_the_tests_transaction(db, body):
    Group.objects.create(name="the test's")
    assert task.apply([scripted.number_of(body)]).get() == 2
    assert Group.objects.count() == 2


def test_async_code_gets_the_very_connection_object_on_which_a_tenant_is_set(db):
    own = connections["default"]
    body = sync_to_async(lambda: connections["default"] is own)
    assert task.apply([scripted.number_of(body)]).get() is True


def writing(service):
    def write():
        Group.objects.create(name=f"try {service.calls + 1}")
        service()

    return scripted.number_of(lambda: step.run("write", write, atomic=True))


def test_an_eager_atomic_step_keeps_only_the_writes_of_the_try_that_succeeded(db):
    task.apply([writing(Service(TransientError(), TransientError(), None))]).get()
    assert [group.name for group in Group.objects.all()] == ["try 3"]


def test_so_does_a_task_that_is_called_as_a_function(db):
    with pytest.raises(StepFailed):
        task(writing(Service(TransientError())))
    assert not Group.objects.exists()


def test_an_eager_atomic_step_still_runs_in_a_test_that_has_no_database():
    assert task.apply([scripted.number_of(lambda: step.run("a", lambda: 1, atomic=True))]).get() == 1
