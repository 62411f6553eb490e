"""What a seed stands for: the jobs to send, and the kills to make."""

import random
from itertools import cycle, islice
from typing import NamedTuple

TARGETS = ("child", "worker", "broker", "database", "child", "worker")
LEASE = 5.0


class Job(NamedTuple):
    name: str
    """Also its task id."""
    number: int
    failures: int = 0
    seconds: float = 0.0
    task: str = "plain"
    """A "quiet" one stores no result, and a "fragile" one becomes a dead letter at its first crash."""
    inputs: tuple[str, ...] = ()
    """The jobs whose values it takes."""


class Flow(NamedTuple):
    shape: str
    jobs: tuple[Job, ...]


class Strike(NamedTuple):
    target: str
    position: float
    """The share of the messages that is sent before it."""
    delay: float
    downtime: float
    pick: int


def value_of(number, inputs):
    """A value that shows whether a job got each of its inputs, in order."""
    for each in inputs:
        number = (number * 31 + each) % 1_000_003
    return number


def right_values(flows):
    values = {}
    for job in (job for flow in flows for job in flow.jobs):
        values[job.name] = value_of(job.number, [values[name] for name in job.inputs])
    return values


def make_flows(seed, jobs):
    dice, flows, count = random.Random(f"jobs {seed}"), [], 0
    while count < jobs:
        [shape] = dice.choices(("single", "chain", "chord"), (8, 1, 1)) if jobs - count > 6 else ["single"]
        size = {"single": 1, "chain": dice.randint(2, 4), "chord": dice.randint(3, 6)}[shape]
        names = [f"{shape}-{len(flows)}.{index}" for index in range(size)]
        flows.append(Flow(shape, tuple(_job(dice, shape, names, index) for index in range(size))))
        count += size
    return flows


def make_strikes(seed, kills):
    dice = random.Random(f"kills {seed}")
    targets = dice.sample(list(islice(cycle(TARGETS), kills)), kills)
    positions = []
    for index in range(kills):
        # Some come in pairs, so that one thing dies while another is still away.
        paired = positions and dice.random() < 0.15
        positions.append(positions[-1] if paired else 0.95 * (index + dice.uniform(0.2, 1)) / kills)
    return [
        Strike(target, position, dice.uniform(0, 0.1), _downtime(dice), dice.randrange(1000))
        for target, position in zip(targets, positions, strict=True)
    ]


def _job(dice, shape, names, index):
    earlier, is_last = names[:index], index == len(names) - 1
    inputs = {"single": [], "chain": earlier[-1:], "chord": earlier if is_last else []}[shape]
    [failures] = dice.choices((0, 1, 2), (85, 10, 5))
    [seconds] = dice.choices((0, 0.02, 0.2), (50, 45, 5))
    task = dice.choice(("plain", "plain", "fragile", "quiet" if shape == "single" else "plain"))
    return Job(names[index], dice.randrange(1_000_000), failures, seconds, task, tuple(inputs))


def _downtime(dice):
    return LEASE * 1.4 if dice.random() < 0.15 else dice.uniform(0, 1.5)
