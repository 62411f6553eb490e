"""Whether a running job has secrets, in which case its errors' messages are hidden like its arguments."""

import json
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

from celery import Task

from celery_resilient.core.records import ErrorInfo
from celery_resilient.execution import calls, error_text, tracebacks
from celery_resilient.execution.calls import Call
from celery_resilient.masking import SEARCHED, Masked, looks_like_token, mask_arguments

_ONE_WORD = re.compile(r"\S{12,}")
_QUOTED_START = 8


class JobSecrets:
    """The secrets in a job's arguments and in the values that its steps have returned.

    Nothing is searched until it is asked, so a job that succeeds pays for no search.
    """

    def __init__(self, task: Task, call: Callable[[], Call]) -> None:
        self._task = task
        self._unsearched_call: Callable[[], Call] | None = call
        self._unsearched_steps: list[tuple[str, Callable[[], Iterable[Any]]]] = []
        self._in_arguments = self._in_steps = False
        self._known: list[str] = []
        self._step_words: set[str] = set()
        self._searching = threading.Lock()  # The timer that writes the job's progress asks too.

    def note_step(self, key: str, value: str) -> None:
        """Take note of a value, as JSON, that the body has been given."""
        self._unsearched_steps.append((key, lambda: [json.loads(value)]))

    def note_children(self, key: str, results: Iterable[Any]) -> None:
        self._unsearched_steps.append((key, lambda: results))

    @property
    def exist(self) -> bool:
        with self._searching:
            if self._unsearched_call:
                call = self._unsearched_call()
                hidden = calls.hidden_by_sender(self._task, call)
                self._in_arguments = self._take(calls.mask(self._task, call, SEARCHED)) or bool(hidden)
                self._known += hidden
                self._unsearched_call = None
        return self.exist_in_steps or self._in_arguments

    @property
    def exist_in_steps(self) -> bool:
        with self._searching:
            while self._unsearched_steps:
                key, values = self._unsearched_steps.pop()
                for value in values():
                    self._in_steps |= self._search_step(key, value)
        return self._in_steps

    @property
    def known(self) -> list[str]:
        """The first few hundred, to mask wherever they are quoted whole."""
        return self._known if self.exist else []

    def error_info(self, error: BaseException) -> ErrorInfo:
        """The error as text. Its messages are withheld if the job has secrets, or they quote a step."""
        info = error_text.error_info(error, self.known)
        is_payload = self.exist or any(word in info.traceback for word in tuple(self._step_words))
        return error_text.withheld(info, tracebacks.without_messages(error)) if is_payload else info

    def error_of_child(self, error_type: str, message: str) -> ErrorInfo:
        """A child's error, with its message withheld if this job has secrets.

        A child's error may quote what this job has passed to it.
        """
        info = ErrorInfo(error_type, message)
        return error_text.withheld(info, "") if message and self.exist else info

    def _search_step(self, key: str, value: object) -> bool:
        sensitive = getattr(self._task, "sensitive", ())
        # In a key from the code, such as "sync: run get_token(user)", only the callee names the value.
        name = key if key in sensitive else key.partition("(")[0].rpartition(": ")[2]
        if isinstance(value, str) and _ONE_WORD.fullmatch(value):
            self._step_words.add(value[:_QUOTED_START])
            if looks_like_token(value):
                sensitive = (name,)
        return self._take(mask_arguments((), {name: value}, (), sensitive, SEARCHED))

    def _take(self, searched: Masked) -> bool:
        """What is too large to search to its end counts as secret."""
        self._known += searched.secrets[: max(0, SEARCHED.secrets - len(self._known))]
        return searched.has_secrets or not searched.is_complete
