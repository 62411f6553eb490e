"""Giving each message of a tracked task the id of the job that it will become."""

from typing import Any

from celery import signals

from celery_resilient.core.identity import HEADER, JobRef, new_id
from celery_resilient.core.message import lasting_headers, parts
from celery_resilient.execution.context import current

tracked_names: set[str] = set()
"""The tracked tasks that this process has sent. Other tasks' messages go out without a job id."""


@signals.before_task_publish.connect(weak=False)
def _add_job_id(sender: str, headers: dict[str, Any], body: Any, **_kwargs: Any) -> None:
    context = current.get()
    if context and sender in tracked_names:
        context.attempt.sent_task_ids.add(lasting_headers(headers, body).get("id", ""))
    if context and context.successor_ids:
        # A chord that was not frozen has a new group id each time, and needs all its members again.
        chord = lasting_headers(headers, body).get("group") if parts(body)[2].get("chord") else None
        headers[HEADER] = str(JobRef(context.successor_ids.next(sender, chord)))
    elif sender in tracked_names:
        headers[HEADER] = str(JobRef(new_id()))
    else:
        headers.pop(HEADER, None)
