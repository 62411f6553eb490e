"""A ledger with a past, of any size, written by PostgreSQL itself.

The mix is the same at every size, and is lopsided as real ones are: most letters are of one old kind, a bad
deploy lately killed 3% of them across six tasks, and a few rows of a rare task are the oldest of all.
"""

from celery_resilient.core.message import Message

TABLES = ("resilient_job", "resilient_dead_letter", "resilient_attempt", "resilient_action")

_SERIES = """
    SELECT n, now() - (%(size)s - n) * interval '6 days' / %(size)s AS at,
        CASE WHEN n <= 60 THEN 'shop.rare' WHEN n > 0.97 * %(size)s THEN 'shop.deployed_' || n %% 6
             WHEN n %% 10 < 7 THEN 'shop.send_order' ELSE 'shop.task_' || n %% 9 END AS task,
        CASE WHEN n <= 60 THEN 'rare' WHEN n > 0.97 * %(size)s THEN 'default'
             WHEN n %% 10 < 7 THEN 'erp' ELSE 'policy_' || n %% 3 END AS policy,
        CASE WHEN n <= 60 THEN 'slow' ELSE 'celery' END AS queue,
        CASE WHEN n <= 60 THEN 'tenant-rare' WHEN n %% 2 = 0 THEN 'tenant-big'
             ELSE 'tenant-' || n %% (%(size)s / 100) END AS partition
    FROM generate_series(1, %(size)s) n"""

_JOBS = f"""
    INSERT INTO resilient_job (id, app, task_id, task_name, queue, policy, partition, key, arguments,
        replayable, idempotency_key, message, state, waiting_for, gate, due_at, root_id,
        lane, token, worker, created_at, updated_at)
    SELECT md5(side || n)::uuid, 'shop', md5('task' || side || n)::uuid, task, queue, policy, partition,
        side || '-' || n, '(' || n || ',) {{}}', true, md5(n::text), %(message)s, state,
        CASE state WHEN 'held' THEN 'breaker' WHEN 'waiting' THEN
            CASE WHEN n <= 60 THEN 'snooze' WHEN n %% 3 = 0 THEN 'timeout' ELSE 'error' END END,
        CASE state WHEN 'held' THEN 'breaker:erp' END,
        CASE WHEN state IN ('waiting', 'succeeded') THEN at + interval '5 days' END,
        CASE WHEN n %% 10 = 0 THEN 'one-large-chord' END,
        left(md5(task || queue), 16), CASE state WHEN 'running' THEN md5(n::text) END,
        CASE state WHEN 'running' THEN 'worker' END, at, at
    FROM ({_SERIES}) series, unnest(ARRAY['order', 'parcel']) side, LATERAL (SELECT CASE
        WHEN side = 'order' THEN 'dead' WHEN n %% 100 < 20 THEN 'waiting' WHEN n %% 100 < 30 THEN 'held'
        WHEN n > %(size)s - 20 THEN 'running' ELSE 'succeeded' END AS state) chosen"""

_LETTERS = f"""
    INSERT INTO resilient_dead_letter (job_id, app, task_id, task_name, queue, policy, partition, key,
        arguments, replayable, error_type, error_message, traceback, place, status, reason, why, step,
        kind, errbacks_ran, timed_out, completed, created_at, died_at)
    SELECT md5('order' || n)::uuid, 'shop', md5('taskorder' || n)::uuid, task, queue, policy, partition,
        'order-' || n, '(' || n || ',) {{}}', true, 'KeyError', 'price_of_' || n,
        repeat('  File "shop/tasks.py", line 7, in run' || chr(10), 12), task, 'open',
        CASE WHEN n <= 60 THEN 'crashed' WHEN policy = 'erp' THEN 'exhausted' ELSE 'unknown_error' END,
        'KeyError is not known to any rule', '', left(md5(task), 16), false, false, false, at, at
    FROM ({_SERIES}) series"""

_REST = (
    """INSERT INTO resilient_attempt (job_id, number, step, cause, why, hostname, started_at, ended_at,
        error_type, error_message, traceback, place)
    SELECT job_id, 1, '', 'error', why, 'worker', died_at, died_at, error_type, error_message, '', place
    FROM resilient_dead_letter""",
    """INSERT INTO resilient_action (created_at, actor, verb, subject, job_id, note, details)
    SELECT died_at, 'olga', 'replay', task_name, CASE WHEN id > 60 THEN job_id END, '', '{}'
    FROM resilient_dead_letter""",
    """INSERT INTO resilient_circuit (id, policy, partition, state, failures, cooldown, probe, last_probe,
        revision, changed_at) VALUES ('erp', 'erp', '', 'open', '{}', 30, '', '', 0, now())""",
    """INSERT INTO resilient_minute_stats
    SELECT extract(epoch FROM now())::bigint / 60 - n, 'erp', 900, 80, 7, 1
    FROM generate_series(0, 10080) n""",
)


def write(connection, size):
    """Add `size` letters with their dead jobs, and as many jobs again in other states."""
    message = Message({}, {}, b"[[7], {}, {}]", "application/json", "utf-8", "celery").pack()
    with connection.cursor() as cursor:
        # Building an index afterwards is many times faster than feeding it row by row.
        cursor.execute(
            """SELECT indexname, indexdef FROM pg_indexes
            WHERE tablename = ANY(%s) AND indexdef NOT LIKE 'CREATE UNIQUE%%'""",
            [list(TABLES)],
        )
        indexes = dict(cursor.fetchall())
        cursor.execute(f"DROP INDEX {', '.join(indexes)}")
        for statement in (_JOBS, _LETTERS):
            cursor.execute(statement, {"size": size, "message": message})
        for statement in (*_REST, *indexes.values(), "VACUUM ANALYZE", "CHECKPOINT"):
            cursor.execute(statement)
