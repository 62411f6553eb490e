"""A step's key is the same on every interpreter, and the keys that version 0.1 stored still match."""

import json
from pathlib import Path

import pytest

from celery_resilient.core.text import digest
from celery_resilient.masking import text
from django_celery_resilient.models import Step
from tests.steps import keyed_job

KEYS = [
    "body: run get('reserve')",
    "body: run get(...) #9f37253e651b",
    "body: run get(...) #b05fb7a4944a",
    "body: run get('login', password=...) #4b90c488afc4",
    "body: run get(..., stripe_key=...) #7f1ec9e51894",
    "body: run get(..., token=..., note=...) #1949eab252e0",
    "named-7",
    "body: run get(...) #66e3a4628c14 (1 of 2, 997355)",
    "body: run get(...) #66e3a4628c14 (2 of 2, 997355)",
    "body: delay 60",
]
STORED = json.loads(Path(__file__).with_name("stored_keys.json").read_text())
"""The key and site that version 0.1 saved for each step, by the interpreter that ran it."""


@pytest.fixture
def asleep(resilient, start):
    keyed_job.calls.clear()
    result = start(keyed_job.body)
    resilient.advance()
    return result


def saved_keys():
    return list(Step.objects.order_by("position").values_list("key", flat=True))


def test_keys_are_these_on_every_interpreter_and_show_no_secret(asleep):
    assert saved_keys() == KEYS
    assert not any(secret in key for key in saved_keys() for secret in ("swordfish", "horse", "'abc'"))


@pytest.mark.parametrize("rules", ["the same", "stricter"])
@pytest.mark.parametrize("python", STORED)
def test_a_job_that_the_first_release_began_repeats_no_step(resilient, asleep, python, rules, monkeypatch):
    for now, (key, site) in zip(saved_keys(), STORED[python], strict=True):
        Step.objects.filter(key=now).update(key=key, slot=digest(key), site=site)
    if rules == "stricter":
        monkeypatch.setattr(text, "looks_secret", lambda name: True)
        monkeypatch.setattr("celery_resilient.steps.sites._sources", {})
    resilient.drain()
    assert (asleep.get(), len(keyed_job.calls), resilient.job().waits) == (list(range(1, 11)), 10, [60])
