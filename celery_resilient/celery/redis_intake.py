"""Taking messages from Redis in batches, each batch in one atomic step.

Kombu pops one message, and then records it as unacked. That is two round trips for each, and a kill between
them loses it. Here a script does both, and drops wake-ups without recording them. A script cannot block, so
an idle worker waits with `_ListWatcher`, which pops nothing from a queue.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from celery.worker import state
from kombu.transport import virtual

from celery_resilient.celery.acks import Acks
from celery_resilient.core import codec
from celery_resilient.core.identity import new_id
from celery_resilient.sending import wakeups

_MOST = 32
_ASK_AGAIN_AFTER = 0.25
"""Seconds until a worker with no room looks again, for other queues' messages and to stay connected."""

# KEYS: Kombu's two records of what is unacked, then the lists in the order in which to serve them.
# ARGV: how many messages to take, how many wake-ups to drop, and the time.
# It returns the messages, the first wake-up of each lane, the number dropped, and why it stopped.
# Redis serves nobody else meanwhile, so it does not decode the body, and stops after 256 KB.
_TAKE = """
local function read(item)
    local body_end = item:sub(1, 10) == '{"body": "' and item:find('", ', 11, true)
    local envelope = body_end and '{' .. item:sub(body_end + 3) or item
    local properties = cjson.decode(envelope).properties
    local info = properties.delivery_info
    local route = cjson.encode(info.exchange) .. ',' .. cjson.encode(info.routing_key)
    -- A record with a type that Python cannot decode would end every worker that tried to restore it.
    for kind in envelope:gmatch('"__type__":%s*([^,}]*)') do
        local known = ' "datetime" "date" "time" "decimal" "uuid" "bytes" "base64" '
        assert(known:find(' ' .. kind .. ' ', 1, true))
    end
    assert(properties.delivery_tag:find('^[%w-]+$'))
    return properties.delivery_tag, '[' .. item .. ',' .. route .. ']'
end
local taken, wakeups, lanes, dropped, bytes, list, why = {}, {}, {}, 0, 0, 3, 'empty'
while KEYS[list] do
    if #taken >= tonumber(ARGV[1]) or bytes >= 262144 then
        why = 'more'
        break
    end
    local item = redis.call('RPOP', KEYS[list])
    local _, header_end = (item and #item < 1500 and item or ''):find('"WAKEUP": "', 1, true)
    if not item then
        list = list + 1
    elseif header_end and dropped >= tonumber(ARGV[2]) then
        redis.call('RPUSH', KEYS[list], item)
        why, list = 'no room', list + 1
    elseif header_end then
        local lane, due_at = item:match('^(%S+ %S+) ([^"]*)', header_end + 1)
        if lane and not lanes[lane] then
            lanes[lane] = true
            table.insert(wakeups, lane .. ' ' .. due_at)
        end
        dropped = dropped + 1
    else
        local is_readable, tag, record = pcall(read, item)
        if not is_readable then
            redis.call('RPUSH', KEYS[list], item)
            why = 'unreadable'
            break
        end
        redis.call('ZADD', KEYS[1], ARGV[3], tag)
        redis.call('HSET', KEYS[2], tag, record)
        table.insert(taken, {list - 3, tag, item})
        bytes = bytes + #item
    end
end
return {taken, wakeups, dropped, why}
""".replace("WAKEUP", wakeups.HEADER)


class RedisIntake:
    def __init__(self, consumer: Any, acks: Acks, wake: Callable[[str], None], *, is_solo: bool) -> None:
        self._consumer, self._acks, self._wake = consumer, acks, wake
        self._channel = channel = consumer.task_consumer.channel
        # These run or block as a message is delivered, and would hear of a shutdown only after the batch.
        is_blocking = is_solo or consumer.hub is None
        self._only_for_free_slots = is_blocking or consumer.app.conf.worker_disable_prefetch
        self._watcher = _ListWatcher(channel)
        self._stopped_for, self._asked_at = "more", 0.0
        """Why the last script stopped: "more", "empty", "no room" or "unreadable"."""
        self._read_reply: Callable[[], object] = lambda: None
        self._forgotten: set[str] = set()
        self._kombus_read = channel._brpop_read
        channel._brpop_start = partial(self._ask, channel._brpop_start)
        channel._brpop_read = channel.handlers["BRPOP"] = self._read
        channel.qos.append = partial(self._append, channel.qos.append)
        channel.qos.ack = partial(self._ack, channel.qos.ack)
        acks.on_stored = self._forget

    def close(self) -> None:
        self._watcher.close()

    def _ask(self, kombus: Callable[[], None]) -> None:
        """Send the next command. Kombu calls this whenever its prefetch has room and no reply is awaited."""
        if self._stopped_for == "empty" and self._watcher.wait(self._lists()[1]):
            self._read_reply = self._read_watcher
        elif self._stopped_for in ("empty", "unreadable"):
            # Kombu's own command works, or fails in a way that Celery knows.
            self._stopped_for, self._read_reply = "more", self._kombus_read
            kombus()
        elif (
            self._stopped_for == "more"
            or self._acks.allowance.left
            or time.monotonic() > self._asked_at + _ASK_AGAIN_AFTER
        ):
            self._ask_for_batch()

    def _lists(self) -> tuple[list[str], list[str]]:
        """The keys of the lists to serve, in order, after the queue of each."""
        channel = self._channel
        queues = channel._queue_cycle.consume(len(channel.active_queues))
        lists = [channel._q_for_pri(queue, step) for step in channel.priority_steps for queue in queues]
        return queues * len(channel.priority_steps), [channel.global_keyprefix + key for key in lists]

    def _ask_for_batch(self) -> None:
        channel, (queues, lists) = self._channel, self._lists()
        most = min(channel.qos.can_consume_max_estimate() or _MOST, _MOST)
        if self._only_for_free_slots:
            most = min(
                most,
                max(self._consumer.pool.limit - len(state.reserved_requests), self._acks.allowance.left, 1),
            )
        keys = [
            channel.global_keyprefix + key for key in (channel.unacked_index_key, channel.unacked_key)
        ] + lists
        self._read_reply, self._asked_at = partial(self._read_batch, queues, lists), time.monotonic()
        _send(channel, "EVAL", _TAKE, len(keys), *keys, most, self._acks.allowance.left, time.time())

    def _read(self, **_options: Any) -> bool:
        self._read_reply()
        return True

    def _read_watcher(self) -> None:
        self._stopped_for = "more" if _reply(self._channel, refused=False) is not False else "unreadable"

    def _read_batch(self, queues: list[str], lists: list[str]) -> None:
        channel = self._channel
        taken, lanes, dropped, why = _reply(channel, refused=([], [], 0, b"unreadable"))
        self._stopped_for = "more" if taken and why == b"no room" else why.decode()
        self._acks.allowance.spend(dropped)
        for wakeup in lanes:
            self._wake(wakeup.decode())
        # From here on, Kombu restores them all if the worker stops.
        for _, tag, _ in taken:
            virtual.QoS.append(channel.qos, None, tag.decode())
        for index, tag, item in taken:
            self._watcher.used.add(lists[index])
            channel._queue_cycle.rotate(queues[index])
            self._deliver(queues[index], tag.decode(), item)

    def _deliver(self, queue: str, tag: str, item: bytes) -> None:
        try:
            self._channel.connection._deliver(codec.loads(item.decode(errors="replace")), queue)
        except Exception:
            self._forget_unless_appended(tag)
            raise
        self._forget_unless_appended(tag)

    def _forget_unless_appended(self, tag: str) -> None:
        """Remove the message from Redis's unacked ones if Kombu has not taken it on.

        Kombu keeps no record of a message that needs no ack, or whose envelope would end each worker.
        """
        if self._is_awaited(tag):
            self._channel.qos.ack(tag)

    def _append(self, kombus: Callable[[Any, str], None], message: Any, tag: str) -> None:
        if self._is_awaited(tag):
            virtual.QoS.append(self._channel.qos, message, tag)
        else:
            kombus(message, tag)

    def _is_awaited(self, tag: str) -> bool:
        return self._channel.qos._delivered.get(tag, self) is None

    def _forget(self, messages: Sequence[Any]) -> None:
        """Delete the unacked records of stored messages at once.

        Their acks then only free the prefetch window.
        """
        qos, tags = self._channel.qos, [raw.delivery_tag for raw in messages]
        if tags:
            # With no MULTI, which a Redis that is out of memory refuses even for deletes.
            with suppress(*self._consumer.connection_errors), self._channel.conn_or_acquire() as client:
                pipe = client.pipeline(transaction=False)
                pipe.hdel(qos.unacked_key, *tags).zrem(qos.unacked_index_key, *tags).execute()
                self._forgotten.update(tags)

    def _ack(self, kombus: Callable[[str], None], tag: str) -> None:
        if tag in self._forgotten:
            self._forgotten.discard(tag)
            virtual.QoS.ack(self._channel.qos, tag)
        else:
            kombus(tag)


class _ListWatcher:
    """Waits until any of several lists has an item, without removing it.

    `BLMOVE` from a list's end to the same end waits for one list and changes nothing. So each watched list
    has a connection with that command and, queued behind it, a push to this worker's own key, which Kombu's
    connection waits for. Lists of a priority that has not been used yet are found within a second instead.
    """

    def __init__(self, channel: Any) -> None:
        self._channel, self._key = channel, f"{channel.global_keyprefix}resilient-watcher-{new_id()}"
        self._watchers: dict[str, Any] = {}
        self._is_supported = True
        self.used: set[str] = set()

    def wait(self, lists: list[str]) -> bool:
        """Begin to wait.

        False if Redis refuses, as it does before version 6.2 or when it is out of memory.
        """
        queues = len(lists) // len(self._channel.priority_steps)
        wanted = {*lists[:queues], *self.used.intersection(lists)}
        try:
            for key in wanted if self._is_supported else ():
                self._watch(key)
        except self._channel.ResponseError as error:
            self._is_supported = "unknown command" not in str(error).lower()
            self.close()
            return False
        if self._is_supported:
            _send(self._channel, "BRPOP", self._key, 1)
        return self._is_supported

    def close(self) -> None:
        while self._watchers:
            self._watchers.popitem()[1].disconnect()

    def _watch(self, key: str) -> None:
        if (watcher := self._watchers.get(key)) is None:
            pool = self._channel.client.connection_pool
            watcher = self._watchers[key] = pool.connection_class(**pool.connection_kwargs)
        elif self._is_still_waiting(watcher):
            return
        # The timeout keeps the connection from looking idle to a proxy.
        commands = [
            ("BLMOVE", key, key, "RIGHT", "RIGHT", 30),
            ("LPUSH", self._key, 1),
            ("EXPIRE", self._key, 60),
        ]
        watcher.send_packed_command(watcher.pack_commands(commands), check_health=False)

    def _is_still_waiting(self, watcher: Any) -> bool:
        """Whether the connection has had no answer. If it has had one, make it ready for new commands."""
        try:
            if not watcher.can_read(0):
                return True
            for _ in range(3):
                watcher.read_response()
        except self._channel.ResponseError:
            raise
        except self._channel.connection_errors:
            watcher.disconnect()  # It idles while the worker is busy, and Redis may close it for that.
        return False


def _send(channel: Any, *command: object) -> None:
    """Send a command on the connection whose replies Kombu's event loop waits for."""
    channel._in_poll, channel._brpop_sent_at = channel.client.connection, time.monotonic()
    channel._in_poll.send_command(*command)


def _reply(channel: Any, refused: Any) -> Any:
    channel._in_poll = None
    try:
        return channel.client.connection.read_response()
    except channel.ResponseError:
        return refused
