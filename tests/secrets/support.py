"""Planting secrets, and collecting all the places in which none may turn up."""

import io
import json
import random
import re
from collections import deque

from cryptography.fernet import Fernet
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.db import connection
from django.test import Client
from django.urls import reverse
from django.utils import timezone

from django_celery_resilient.models import DeadLetter, Job
from tests.secrets import tasks

OLD_KEY, NEW_KEY = (Fernet.generate_key().decode() for _ in range(2))

_PIECE = re.compile(r"zq[A-Z]\dzq[A-Z]\d", re.IGNORECASE)


def planted(seed, pieces=8):
    """A secret of which any 14 characters are known by `found_in`, in any case."""
    draw = random.Random(seed)
    return "".join(f"zq{draw.choice('ABCDEFGH')}{draw.randrange(10)}" for _ in range(pieces))


def found_in(texts):
    """Each text that has part of a planted secret, cut down to the part and what is around it."""
    hits = (_PIECE.search(text) for text in texts)
    return [hit.string[max(hit.start() - 200, 0) : hit.end() + 50] for hit in hits if hit]


def _nested(value, depth):
    return {"level": _nested(value, depth - 1)} if depth else value


PLACES = {
    "sensitive": lambda secret: ([None, secret], {}),
    "item 51": lambda secret: ([None, [*range(50), secret]], {}),
    "item 600": lambda secret: ([None, [*map(str, range(600)), secret]], {}),
    "key of a dict": lambda secret: ([None, {secret: 1}], {}),
    "long, after a local time": lambda secret: ([timezone.localtime(), secret * 100], {}),
    "long, after integer keys": lambda secret: ([{1: 2}, secret * 100], {}),
    "signature": lambda secret: ([tasks.pays.s("ann", secret)], {}),
    "signature of an unknown task": lambda secret: ([dict(tasks.pays.s(secret), task="far.away")], {}),
    "row 80": lambda secret: ([[*({"n": n} for n in range(79)), {"password": secret}]], {}),
    "deep": lambda secret: ([_nested({"api_key": secret}, 9)], {}),
    "url": lambda secret: ([f"https://ann:{secret}@erp.example"], {}),
    **{
        name: lambda secret, name=name: ([], {name: secret})
        for name in ("stripe_key", "auth_code", "tokens", "recovery_codes")
    },
}
STEP_VALUES = [
    ("login", "bare"),
    ("login", "named"),
    ("vault", "list"),
    ("fetch tokens", "list"),
    "child",
    "signal",
]


def send(place, leak, quote, secret):
    if place == "child":
        return tasks.leaks_a_result.delay(leak, quote, secret[::-1])
    if place == "signal":
        result = tasks.leaks_a_signal.delay(leak, quote)
        Job.objects.filter(task_id=result.id).signal("approval", {"password": secret})
        return result
    if place in STEP_VALUES:
        return tasks.leaks_a_step_value.delay(leak, quote, *place, secret[::-1])
    args, kwargs = PLACES[place](secret)
    return tasks.leaks.delay(leak, quote, *args, **kwargs)


def command(*arguments):
    printed = io.StringIO()
    call_command("resilient", *map(str, arguments), stdout=printed)
    return json.loads(printed.getvalue()) if "--json" in arguments else printed.getvalue()


def staff(*, payload):
    """A client with every permission of the app, with or without that for payloads."""
    user, _ = User.objects.get_or_create(username=f"staff {payload}", is_staff=True)
    permissions = Permission.objects.filter(content_type__app_label="django_celery_resilient")
    user.user_permissions.set(permissions if payload else permissions.exclude(codename="view_payload"))
    client = Client()
    client.force_login(user)
    return client


def page(client, name, *args, query=""):
    response = client.get(reverse(f"admin:django_celery_resilient_{name}", args=args) + query)
    assert response.status_code == 200
    return response.content.decode()


def job_pages():
    """Each job's page and what `show` prints of it, and the lists and confirmations that name it."""
    client = staff(payload=False)
    for job in Job.objects.all():
        yield page(client, "job_change", job.pk)
        yield repr(command("show", job.pk, "--json"))
    yield page(client, "job_changelist")
    if letters := ",".join(map(str, DeadLetter.objects.values_list("pk", flat=True))):
        yield page(client, "deadletter_changelist")
        yield page(client, "deadletter_discard", query=f"?ids={letters}")


def linked_pages(most):
    """What a person without the payload permission reaches by links, and what the commands list."""
    client, start = staff(payload=False), reverse("admin:app_list", args=["django_celery_resilient"])
    seen, unread = {start}, deque([start])
    for _ in range(most):
        text = client.get(address := unread.popleft(), follow=True).content.decode()
        yield text
        for href in re.findall(r'href="([^"#]+)"', text):
            link = (address.partition("?")[0] if href[0] == "?" else "") + href.replace("&amp;", "&")
            if link.startswith(start) and link not in seen:
                seen.add(link)
                unread.append(link)
    for what in ("letters", "groups", "jobs", "breakers", "actions"):
        yield repr(command("list", what, "--limit", 1000, "--json"))


def dump():
    """Every value of every table, with binary ones as their bytes."""
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names(cursor):
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            for row in cursor.fetchall():
                for value in row:
                    yield (
                        bytes(value).decode("latin-1")
                        if isinstance(value, bytes | memoryview)
                        else str(value)
                    )
