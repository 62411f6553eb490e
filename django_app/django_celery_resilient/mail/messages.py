"""The text of the mails. It holds no arguments, and errors only as the ledger has masked them."""

from collections.abc import Sequence
from typing import NamedTuple

from django.conf import settings
from django.urls import NoReverseMatch, reverse

from celery_resilient.core.text import capped
from django_celery_resilient import conf
from django_celery_resilient.mail.alerts import Alert, BreakerOpened, LineBlocked, NewCause, QueueUnserved

_LISTED = 20
_LONGEST_SUBJECT, _LONGEST_ERROR = 200, 500
_IN_A_SUMMARY = {
    NewCause: "new kinds of dead letter",
    BreakerOpened: "breakers opened",
    LineBlocked: "lines blocked",
    QueueUnserved: "queues with no worker",
}
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]", "testserver")


class Mail(NamedTuple):
    subject: str
    body: str


def single(item: Alert) -> Mail:
    if isinstance(item, LineBlocked):
        waiting = "The jobs behind this dead letter wait until it is replayed or discarded."
        return Mail(_headline(item), f"{_headline(item)}.\n{waiting}\n\n{_link(item)}\n")
    if isinstance(item, QueueUnserved):
        advice = "Start a worker for it, or send its jobs elsewhere with `manage.py resilient move`."
        return Mail(
            _headline(item), f"{_headline(item)}.\nDue jobs: {item.jobs:,}\n{advice}\n\n{_link(item)}\n"
        )
    if isinstance(item, BreakerOpened):
        held = "Its jobs are held, and spend no attempts, until a probe succeeds."
        return Mail(_headline(item), f"{_headline(item)}.\n{held}\n\n{_link(item)}\n")
    letter = item.latest
    facts = {
        "Task": letter.task_name,
        "Error": f"{letter.error_type}: {capped(letter.error_message, _LONGEST_ERROR)}",
        "Place": letter.place,
        "Decision": capped(letter.why, _LONGEST_ERROR),
        "Letters so far": item.letters,
    }
    lines = "".join(f"{name}: {value}\n" for name, value in facts.items() if value)
    return Mail(_headline(item), f"{lines}\n{_link(item)}\n\nMore of this kind bring no mail for a day.\n")


def summary(items: Sequence[Alert]) -> Mail:
    counts = {name: sum(isinstance(item, kind) for item in items) for kind, name in _IN_A_SUMMARY.items()}
    subject = "; ".join(f"{name}: {count:,}" for name, count in counts.items() if count).capitalize()
    entries = [f"{_headline(item)}\n{_link(item)}" for item in items[:_LISTED]]
    more = [f"And {len(items) - _LISTED:,} more."] if len(items) > _LISTED else []
    return Mail(subject, "\n\n".join(entries + more) + "\n")


def _headline(item: Alert) -> str:
    if isinstance(item, NewCause):
        text = f"Dead letter: {item.latest.task_name} ({item.latest.error_type or item.latest.reason})"
    elif isinstance(item, LineBlocked):
        text = f"Line blocked: {item.task_name}" + (f" ({item.tenant})" if item.tenant else "")
    elif isinstance(item, QueueUnserved):
        text = f"No worker serves the queue {item.queue}"
    else:
        text = f"Breaker open: {item.policy}" + (f" ({item.partition})" if item.partition else "")
    # A line break in somebody's partition would end the Subject header.
    return capped(" ".join(text.split()), _LONGEST_SUBJECT)


def _link(item: Alert) -> str:
    """A link to the admin, or a command for a project that has none."""
    if isinstance(item, NewCause):
        page, query, command = "deadletter", f"?kind={item.topic}", f"list --kind {item.topic}"
    elif isinstance(item, LineBlocked):
        page, query, command = "deadletter", f"?ids={item.letter_id}", f"show {item.letter_id}"
    elif isinstance(item, QueueUnserved):
        page, query, command = "overview", "", "queues"
    else:
        page, query, command = "circuit", "", "list breakers"
    try:
        return _origin() + reverse(f"admin:django_celery_resilient_{page}_changelist") + query
    except (NoReverseMatch, AttributeError):  # The second is for want of a ROOT_URLCONF.
        return f"manage.py resilient {command}"


def _origin() -> str:
    hosts = (host.lstrip(".") for host in settings.ALLOWED_HOSTS if host != "*")
    guesses = (f"https://{host}" for host in hosts if host not in _LOOPBACK)
    return conf.site_url() or next(guesses, "")
