"""Ledger rows as workers leave them, and ways to read a page."""

import html
import json
import re
import uuid

from django.apps import apps
from django.urls import reverse
from django.utils.html import strip_tags
from django.utils.http import urlencode

from celery_resilient.core.message import Message
from celery_resilient.core.text import digest
from django_celery_resilient import times
from django_celery_resilient.models import Attempt, DeadLetter, Job, Step
from tests.support.rows import state_columns

APP = "django_celery_resilient"
_LABELS = ("app", "task_id", "task_name", "queue", "policy", "partition", "key", "arguments", "replayable")


def url(name, *args, **query):
    return reverse(f"admin:{APP}_{name}", args=args) + (f"?{urlencode(query, doseq=True)}" if query else "")


def text(response):
    """What a person reads in the page's main part."""
    page = response.content.decode()
    return " ".join(html.unescape(strip_tags(page[max(page.find("<main"), 0) :])).split())


def links(response):
    """The address of each link to our pages, with its text."""
    found = re.findall(
        rf'<a [^>]*href="([^"]*/{APP}/[^"]*|\?[^"]*)"[^>]*>(.*?)</a>', response.content.decode(), re.DOTALL
    )
    return [(html.unescape(address), " ".join(strip_tags(label).split())) for address, label in found]


def confirm(client, address, **fields):
    """Open a confirmation and send it as a browser would."""
    return submit(client, client.get(address), **fields)


def submit(client, page, **fields):
    """Send a page's form with its hidden fields as they were rendered."""
    hidden = {field.name: field.value() or "" for field in page.context["form"].hidden_fields()}
    address = page.context.get("action") or page.request["PATH_INFO"]
    return client.post(address, hidden | fields, follow=True)


def everything():
    """Every row of the app, to compare before and after."""
    return {model.__name__: list(model.objects.values()) for model in apps.get_app_config(APP).get_models()}


def packed(*args, **kwargs):
    return Message(
        {}, {}, json.dumps([args, kwargs, {}]).encode(), "application/json", "utf-8", "celery"
    ).pack()


def new_job(**fields):
    usual = {
        "id": uuid.uuid4(),
        "app": "shop",
        "task_id": str(uuid.uuid4()),
        "task_name": "shop.send_order",
        "queue": "celery",
        "lane": "any",
        "policy": "erp",
        "arguments": "(7,) {}",
        "idempotency_key": uuid.uuid4().hex,
        "message": packed(7),
        "created_at": times.now(-60),
        "updated_at": times.now(-30),
    }
    return Job(**usual | state_columns(fields.get("state", "waiting")) | fields)


def make_job(**fields):
    return Job.objects.bulk_create([new_job(**fields)])[0]


def change_job(job, **fields):
    """As a worker would, later than all that the test has done so far."""
    fitting = state_columns(fields["state"]) if "state" in fields else {}
    Job.objects.filter(pk=job.pk).update(updated_at=times.now(), **fitting | fields)


def make_letters(count, **fields):
    """Fields go to the letter if it has them, and to its job if that has them."""
    of_job = {name: value for name, value in fields.items() if hasattr(Job, name)}
    jobs = Job.objects.bulk_create(new_job(**{"state": "dead"} | of_job) for _ in range(count))
    usual = {"reason": "unknown_error", "error_type": "KeyError", "place": "shop.tasks.price"}
    own = usual | {"created_at": times.now(-30), "died_at": times.now(-30)}
    own |= {name: value for name, value in fields.items() if hasattr(DeadLetter, name)}
    own["kind"] = digest(jobs[0].task_name, own["error_type"], own["place"])
    DeadLetter.objects.bulk_create(
        DeadLetter(job=job, **{name: getattr(job, name) for name in _LABELS} | own) for job in jobs
    )
    return list(DeadLetter.objects.order_by("-pk")[:count])[::-1]  # MySQL does not return the new keys.


def make_letter(**fields):
    return make_letters(1, **fields)[0]


def make_attempt(job, **fields):
    usual = {"number": 1, "cause": "error", "started_at": times.now(-41), "ended_at": times.now(-40)}
    return Attempt.objects.create(job=job, **usual | fields)


def make_step(job, key, **fields):
    usual = {"kind": "run", "status": "done", "failures": 0, "position": job.steps.count()}
    usual |= {"started_at": times.now(-51), "updated_at": times.now(-50)}
    return Step.objects.create(job=job, key=key, slot=digest(key), **usual | fields)
