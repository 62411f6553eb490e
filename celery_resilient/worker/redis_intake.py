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

from celery_resilient import codec

_MOST = 32

# KEYS: Kombu's two records of what is unacked, then the lists in the order in which to serve them.
# ARGV: how many to take, and the time. A message that it cannot read is left for Kombu.
# Redis serves nobody else meanwhile, so it does not decode the body, and stops after 256 KB.
_TAKE = """
local function read(item)
    local body_end = item:sub(1, 10) == '{"body": "' and item:find('", ', 11, true)
    local properties = cjson.decode(body_end and '{' .. item:sub(body_end + 3) or item).properties
    local info = properties.delivery_info
    local route = cjson.encode(info.exchange) .. ',' .. cjson.encode(info.routing_key)
    return properties.delivery_tag:sub(1), '[' .. item .. ',' .. route .. ']'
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
        # The solo pool runs a message as it is delivered, and would hear no command until a batch's end.
        self._most = 1 if is_solo or consumer.app.conf.worker_disable_prefetch else _MOST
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
        room = min(self._channel.qos.can_consume_max_estimate() or self._most, self._most)
        if not self._can_wait_for_more(room):
            self._ask_for_batch(room)

    def _can_wait_for_more(self, room: int) -> bool:
        """Whether the pool has the next job for each of its slots, so that a larger batch delays none."""
        consumer = self._consumer
        is_small = room < min(consumer.initial_prefetch_count // 2, self._most)
        has_work = len(state.reserved_requests) >= 2 * consumer.pool.num_processes
        return is_small and has_work and consumer.hub is not None  # Without a hub, room wakes nobody.

    def _ask_for_batch(self, most: int) -> None:
        channel = self._channel
        queues = channel._queue_cycle.consume(len(channel.active_queues))
        lists = [channel._q_for_pri(queue, step) for step in channel.priority_steps for queue in queues]
        keys = [
            channel.global_keyprefix + key for key in (channel.unacked_index_key, channel.unacked_key, *lists)
        ]
        self._queues = queues * len(channel.priority_steps)
        channel._in_poll, channel._brpop_sent_at = channel.client.connection, time.monotonic()
        channel._in_poll.send_command("EVAL", _TAKE, len(keys), *keys, most, time.time())

    def _read(self, kombus: Callable[[], bool]) -> bool:
        if not self._queues:
            self._may_have_backlog = kombus()
            return True
        channel, queues, self._queues = self._channel, self._queues, []
        channel._in_poll = None
        taken = channel.client.connection.read_response()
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
            self._channel.connection._deliver(codec.loads(item.decode()), queue)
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
