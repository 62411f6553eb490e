from types import SimpleNamespace

import pytest
from django.contrib.auth.models import Permission

from django_celery_resilient import times
from django_celery_resilient.models import Circuit, RetryPolicy, Worker
from django_celery_resilient.operations import batches, gates, policies
from tests.admin.support import APP, make_attempt, make_job, make_letter, make_step, packed

MARKUP = '"><img src=x onerror=alert(1)>'


@pytest.fixture
def as_staff(client, django_user_model):
    """A function that gives the logged-in client of a staff member with just these permissions."""
    user = django_user_model.objects.create_user("sam", is_staff=True)
    client.force_login(user)

    def with_permissions(*names):
        granted = Permission.objects.filter(content_type__app_label=APP, codename__in=names)
        assert len(granted) == len(set(names))
        user.user_permissions.set(granted)
        return client

    return with_permissions


@pytest.fixture
def world(db):
    """One of everything, with markup in each text that comes from outside, and secrets in each payload."""
    named = dict.fromkeys(
        ("task_name", "task_id", "queue", "policy", "partition", "key", "arguments"), MARKUP
    )
    failure = dict.fromkeys(("error_type", "error_message", "traceback", "place", "why", "step"), MARKUP)
    letter = make_letter(
        **named, **failure, message=packed(MARKUP, token="secret-now"), original=packed(token="secret-before")
    )
    make_attempt(letter.job, hostname=MARKUP, until=times.now(), **failure)
    make_step(letter.job, MARKUP, value=f'["secret-step", {MARKUP}]')
    policy = RetryPolicy.objects.create(name=MARKUP, tasks=[MARKUP])
    policies.change(MARKUP, {"max_attempts": 4}, actor=MARKUP)
    Worker.objects.create(
        id="w", hostname=MARKUP, slots=2, started_at=times.now(), seen_at=times.now(), lease_ends=1e11
    )
    stopped_batch = batches.start({"queue": MARKUP}, action="discard")
    batches.stop(stopped_batch, actor=MARKUP)
    return SimpleNamespace(
        stopped_batch=stopped_batch,
        letter=letter,
        job=make_job(**named, root_id=MARKUP, due_at=times.now(-5), message=packed(token="secret-job")),
        policy=policy,
        unused_policy=RetryPolicy.objects.create(name=f"unused {MARKUP}"),
        change=policy.changes.get(),
        pause=gates.pause(task_name=MARKUP, note=MARKUP, actor=MARKUP),
        circuit=Circuit.objects.create(
            id=Circuit.id_of(MARKUP, MARKUP), policy=MARKUP, partition=MARKUP, state="open"
        ),
        batch=batches.start({"task": MARKUP}, action="discard", note=MARKUP, actor=MARKUP),
    )
