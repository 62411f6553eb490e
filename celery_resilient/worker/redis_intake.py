"""Taking a backlog from Redis in batches, each in one atomic step.

Kombu pops one message, and then records it as unacked. That is two round trips for each, and a kill
between them loses it. Only the wait for an empty queue still needs Kombu's way: a script cannot block.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.worker import state
from kombu.transport import virtual

from celery_resilient.core import codec

_MOST = 32
_WAIT_FOR_ROOM = 1.0
"""No longer, because Redis and proxies close a connection that is idle."""

# KEYS: Kombu's two records of what is unacked, then the lists in the order in which to serve them.
# ARGV: how many to take, and the time. A message that it cannot read is left for Kombu.
# Redis serves nobody else meanwhile, so it does not decode the body, and stops after 256 KB.
_TAKE = """
local function read(item)
    local body_end = item:sub(1, 10) == '{"body": "' and item:find('", ', 11, true)
    local envelope = body_end and '{' .. item:sub(body_end + 3) or item
    local properties = cjson.decode(envelope).properties
    local info = properties.delivery_info
    local route = cjson.encode(info.exchange) .. ',' .. cjson.encode(info.routing_key)
    -- A record with a type that Python cannot decode would end every worker that tried to restore it.
    assert(not envelope:find('"__type__"', 1, true) and properties.delivery_tag:find('^[%w-]+$'))
    return properties.delivery_tag, '[' .. item .. ',' .. route .. ']'
end
local taken, bytes, list = {}, 0, 3
while #taken < tonumber(ARGV[1]) and bytes < 262144 and KEYS[list] do
    local item = redis.call('RPOP', KEYS[list])
    if item then
        local is_readable, tag, record = pcall(read, item)
        if not is_readable then
            redis.call('RPUSH', KEYS[list], item)
            break
        end
        redis.call('ZADD', KEYS[1], ARGV[2], tag)
        redis.call('HSET', KEYS[2], tag, record)
        table.insert(taken, {list - 3, tag, item})
        bytes = bytes + #item
    else
        list = list + 1
    end
end
return taken
"""


class RedisIntake:
    def __init__(self, consumer: Any, *, is_solo: bool) -> None:
        self._consumer = consumer
        self._channel = channel = consumer.task_consumer.channel
        # These run or block as a message is delivered, and would hear of a shutdown only after the batch.
        is_blocking = is_solo or consumer.hub is None
        self._only_for_free_slots = is_blocking or consumer.app.conf.worker_disable_prefetch
        self._asked_at = 0.0
        self._may_have_backlog = True
        self._queues: list[str] = []
        """The queue of each list in the batch that is awaited. Empty while it is Kombu that waits."""
        channel._brpop_start = partial(self._ask, channel._brpop_start)
        channel._brpop_read = channel.handlers["BRPOP"] = partial(self._read, channel._brpop_read)
        channel.qos.append = partial(self._append, channel.qos.append)

    def _ask(self, kombus: Callable[[], None]) -> None:
        self._queues = []
        if not self._may_have_backlog:
            kombus()
            return
        room = min(self._channel.qos.can_consume_max_estimate() or _MOST, _MOST)
        slots, taken = self._consumer.pool.num_processes, len(state.reserved_requests)
        if self._only_for_free_slots:
            self._ask_for_batch(min(room, max(slots - taken, 1)))
        elif taken < 2 * slots or not self._is_worth_waiting(room):  # Each slot must have its next job.
            self._ask_for_batch(room)

    def _is_worth_waiting(self, room: int) -> bool:
        is_small = room < min(self._consumer.initial_prefetch_count // 2, _MOST)
        return is_small and time.monotonic() < self._asked_at + _WAIT_FOR_ROOM

    def _ask_for_batch(self, most: int) -> None:
        channel = self._channel
        queues = channel._queue_cycle.consume(len(channel.active_queues))
        lists = [channel._q_for_pri(queue, step) for step in channel.priority_steps for queue in queues]
        keys = [
            channel.global_keyprefix + key for key in (channel.unacked_index_key, channel.unacked_key, *lists)
        ]
        self._queues = queues * len(channel.priority_steps)
        self._asked_at = channel._brpop_sent_at = time.monotonic()
        channel._in_poll = channel.client.connection
        channel._in_poll.send_command("EVAL", _TAKE, len(keys), *keys, most, time.time())

    def _read(self, kombus: Callable[[], bool]) -> bool:
        if not self._queues:
            self._may_have_backlog = kombus()
            return True
        channel, queues, self._queues = self._channel, self._queues, []
        channel._in_poll = None
        try:
            taken = channel.client.connection.read_response()
        except channel.ResponseError:
            taken = []  # Kombu's own command comes next, and works or fails in a way that Celery knows.
        self._may_have_backlog = bool(taken)
        # From here on, Kombu restores them all if the worker stops.
        for _, tag, _ in taken:
            virtual.QoS.append(channel.qos, None, tag.decode())
        for index, tag, item in taken:
            channel._queue_cycle.rotate(queues[index])
            self._deliver(queues[index], tag.decode(), item)
        return True

    def _deliver(self, queue: str, tag: str, item: bytes) -> None:
        try:
            self._channel.connection._deliver(codec.loads(item.decode(errors="replace")), queue)
        except Exception:
            self._forget_unless_appended(tag)
            raise
        self._forget_unless_appended(tag)

    def _forget_unless_appended(self, tag: str) -> None:
        """Kombu keeps no record of a message that needs no ack, or whose envelope would end each worker."""
        if self._is_awaited(tag):
            self._channel.qos.ack(tag)

    def _append(self, kombus: Callable[[Any, str], None], message: Any, tag: str) -> None:
        if self._is_awaited(tag):
            virtual.QoS.append(self._channel.qos, message, tag)
        else:
            kombus(message, tag)

    def _is_awaited(self, tag: str) -> bool:
        return self._channel.qos._delivered.get(tag, self) is None
