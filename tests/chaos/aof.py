"""What became of each message, read from Redis's own append-only file."""

import json
from collections import defaultdict, deque

QUEUE, UNACKED = b"celery", b"unacked"


def commands(stream):
    while header := stream.readline():
        yield [stream.read(int(stream.readline()[1:]) + 2)[:-2] for _ in range(int(header[1:]))]


def fates(log):
    """By task id: "held" if Redis still has a message of it, "dropped" if Kombu lost every one.

    A message is dropped if the last that Redis saw of it was its pop. Kombu records a message as unacked
    before it hands it to the worker, so no worker can have seen that delivery.
    """
    queue, last, tags = deque(), {}, defaultdict(set)
    for name, *arguments in log:
        match name.upper(), *arguments:
            case (b"LPUSH" | b"RPUSH") as push, key, payload if key == QUEUE:
                message = json.loads(payload)
                tag = message["properties"]["delivery_tag"]
                tags[message["headers"]["id"]].add(tag)
                (queue.appendleft if push == b"LPUSH" else queue.append)(tag)
                last[tag] = "held"
            case b"RPOP", key if key == QUEUE:  # This is how Redis logs a BRPOP.
                last[queue.pop()] = "dropped"
            case b"HSET", key, tag, _ if key == UNACKED:
                last[tag.decode()] = "held"
            case b"HDEL", key, tag if key == UNACKED:
                last[tag.decode()] = "acked"
    ends = {task_id: {last[tag] for tag in own} for task_id, own in tags.items()}
    return {
        task_id: "held" if "held" in end else "dropped"
        for task_id, end in ends.items()
        if "held" in end or end == {"dropped"}
    }
