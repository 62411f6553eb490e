"""Bodies that leave a statement, a subprocess or a thread behind when they time out."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil
from asgiref.sync import sync_to_async
from celery import shared_task
from django.contrib.auth.models import Group
from django.db import connection, transaction

from celery_resilient import Policy, ResilientTask, StepFailed, step
from tests.project.journal import note, read

BRIEF = Policy("leftover-brief", timeout=0.5, max_attempts=2, delay=0)
ONCE = Policy("leftover-once", timeout=0.5, max_attempts=1)
UNTIMED = Policy("leftover-untimed", max_attempts=2, delay=0)

SLOW_SELECT = {
    "postgresql": "SELECT %s FROM pg_sleep(600)",
    "mysql": "SELECT %s FROM (SELECT SLEEP(600)) AS slow",
    "sqlite": "SELECT %s FROM (WITH n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n)",
}
_SLEEPING = {
    "postgresql": "SELECT query FROM pg_stat_activity WHERE state = 'active'",
    "mysql": "SELECT info FROM information_schema.processlist WHERE db = DATABASE() AND info IS NOT NULL",
    "sqlite": "SELECT '' WHERE 0",
}


def statements_of(name):
    with connection.cursor() as cursor:
        cursor.execute(_SLEEPING[connection.vendor])
        return [sql for [sql] in cursor.fetchall() if sql.startswith("INSERT") and name in sql]


def insert_slowly(name):
    note(name, overlaps=bool(statements_of(name)))
    with connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO auth_group (name) {SLOW_SELECT[connection.vendor]}", [name])


@shared_task(base=ResilientTask, policy=BRIEF)
def inserts(name):
    try:
        with suppress(Exception):
            insert_slowly(name)
        note(f"{name} went on")
    finally:
        note(f"{name} cleaned up", groups=Group.objects.filter(name=name).count())


@shared_task(base=ResilientTask, policy=BRIEF)
def inserts_in_a_transaction(name):
    with transaction.atomic():
        Group.objects.create(name=f"{name} first")
        insert_slowly(name)


@shared_task(base=ResilientTask, policy=BRIEF)
async def inserts_from_async(name):
    await sync_to_async(insert_slowly)(name)


@shared_task(base=ResilientTask, policy=BRIEF)
def inserts_in_a_thread(name):
    thread = threading.Thread(target=insert_slowly, args=(name,))
    thread.start()
    thread.join()


@shared_task(base=ResilientTask, policy=UNTIMED, soft_time_limit=0.5, time_limit=60)
def inserts_under_a_soft_limit(name):
    insert_slowly(name)


@shared_task(base=ResilientTask, policy=UNTIMED)
def compensates(name):
    try:
        step.run("slow", lambda: insert_slowly(name), policy=ONCE)
    except StepFailed:
        step.run("undo", lambda: Group.objects.create(name=f"{name} undone").name)


@shared_task(base=ResilientTask, policy=UNTIMED)
def on_which_connection(name):
    """As django-tenants does, it keeps state on the connection object and in the session."""
    connection.tenant = name
    with connection.cursor() as cursor:
        cursor.execute("CREATE TEMPORARY TABLE of_this_session (n integer)")

    def look():
        with connection.cursor() as cursor:
            cursor.execute("SELECT count(*) FROM of_this_session")
        note(name, tenant=connection.tenant)

    async def awaited():
        await sync_to_async(look)()

    return awaited()


@shared_task(base=ResilientTask, policy=UNTIMED)
def writes_before_and_after_an_async_step(name):
    Group.objects.create(name=f"{name} before")
    step.run("count", Group.objects.acount)
    Group.objects.create(name=f"{name} after")


@shared_task(base=ResilientTask, policy=UNTIMED)
async def writes_in_an_awaited_atomic_step(name):
    async def write():
        await Group.objects.acreate(name=f"{name} {note(name)}")
        if len(read(name)) == 1:
            raise ConnectionError

    await step.arun("write", write, atomic=True)


def processes_of(name):
    """The commands below carry the job's name as an argument."""
    return [each for each in psutil.process_iter(["cmdline"]) if name in (each.info["cmdline"] or ())]


def _sleeper(name, before=""):
    return ["/bin/sh", "-c", f"{before}/bin/sleep 60; :", name]


def _line(name):
    return subprocess.list2cmdline(_sleeper(name))


def _in_a_with_block(name):
    with subprocess.Popen(_sleeper(name)) as process:
        process.communicate()


def _detached(name):
    subprocess.run(f"{_line(name)} &", shell=True, env={}, start_new_session=True, check=True)
    time.sleep(600)


def _forked(name):
    """A copy of the child, which has all of its open files, and which no `exec` closes."""
    if os.fork() == 0:
        subprocess.run(_sleeper(name), check=False)
        os._exit(0)
    time.sleep(600)


def _killed(name):
    subprocess.Popen(_sleeper(name), env={})
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


WAYS = {
    "communicate": lambda name: subprocess.Popen(_sleeper(name)).communicate(),
    "pipeline": lambda name: subprocess.run(f"{_line(name)} | {_line(name)}", shell=True, check=False),
    "with": _in_a_with_block,
    "system": lambda name: os.system(_line(name)),
    "detached": _detached,
    "deaf": lambda name: subprocess.Popen(_sleeper(name, "trap '' TERM; ")).wait(),
    "forked": _forked,
    "killed": _killed,
}


def _spawns(name, way):
    note(name, overlaps=bool(processes_of(name)))
    WAYS[way](name)


spawns = shared_task(base=ResilientTask, policy=BRIEF, name="spawns")(_spawns)
spawns_untimed = shared_task(base=ResilientTask, policy=UNTIMED, name="spawns_untimed")(_spawns)
spawns_soft = shared_task(base=ResilientTask, policy=UNTIMED, soft_time_limit=0.5, name="spawns_soft")(
    _spawns
)
spawns_hard = shared_task(base=ResilientTask, policy=UNTIMED, time_limit=0.5, name="spawns_hard")(_spawns)


def _tick(name, attempt):
    for _ in range(1200):
        note(f"{name} tick", attempt=attempt)
        time.sleep(0.05)


def _joins_a_thread(name):
    thread = threading.Thread(target=_tick, args=(name, note(name)), daemon=True)
    thread.start()
    thread.join()


threads = shared_task(base=ResilientTask, policy=BRIEF, name="threads")(_joins_a_thread)


@shared_task(base=ResilientTask, policy=UNTIMED)
def threads_in_a_step(name):
    with suppress(StepFailed):
        step.run("join", lambda: _joins_a_thread(name), policy=BRIEF)


@shared_task(base=ResilientTask, policy=BRIEF)
def starts_helpers(name):
    note(name)
    subprocess.Popen(_sleeper(name))
    threading.Thread(target=time.sleep, args=(60,), daemon=True).start()


@shared_task(base=ResilientTask, policy=UNTIMED)
def keeps_a_helper_across_a_step(name):
    helper = subprocess.Popen(_sleeper(f"{name}-helper"))
    with suppress(StepFailed):
        step.run("slow", lambda: _spawns(name, "communicate"), policy=ONCE)
    note(f"{name} after", helper_lives=helper.poll() is None, left=len(processes_of(name)))
    helper.kill()
