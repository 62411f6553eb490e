"""The tasks of a reusable app, which knows nothing of Celery."""

import asyncio

from django.tasks import task

seen = []


@task
def add(a, b=0):
    seen.append(a)
    return (a, b, a + b)


@task(takes_context=True)
def flaky(context, failures, password=""):
    seen.append((context.attempt, context.task_result.status, len(context.task_result.errors)))
    if context.attempt <= failures:
        raise ConnectionError("down")
    return context.task_result.id


@task(takes_context=True, queue_name="mail")
async def greet(context, name):
    await asyncio.sleep(0)
    return f"{name} {context.attempt}"


@task
def broken():
    if "mended" not in seen:
        raise KeyError("sku")


@task
def unserialisable():
    return object()
