"""Acting once on a form that is sent twice, as a double click sends it.

Django masks the CSRF token afresh for each page that it renders. So two requests with the same address
and the same data, token included, are one form sent twice, and the second gets the answer of the first.
"""

import time
from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.db import IntegrityError, transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext as _

from django_celery_resilient import times
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Submission

_KEEP = 86400
_LONGEST_WAIT = 20
_POLL = 0.1


def once(request: HttpRequest, view: Callable[[], HttpResponse]) -> HttpResponse:
    """Call the view, unless this very form has already been acted on. A refused form may be sent again."""
    if "csrfmiddlewaretoken" not in request.POST:
        return view()
    key = salted_hmac(
        __name__, request.get_full_path() + request.POST.urlencode(), algorithm="sha256"
    ).hexdigest()
    row = Submission.objects.using(write_alias()).filter(pk=key)
    give_up_at = time.monotonic() + _LONGEST_WAIT
    while not _claim(key):
        if answer := row.values_list("answer", flat=True).first():
            return _repeat(request, answer)
        if time.monotonic() > give_up_at:
            notice = _("This form has already been sent, and has no answer yet. See Actions for what it did.")
            return HttpResponse(notice, content_type="text/plain; charset=utf-8", status=409)
        time.sleep(_POLL)
    return _answer(request, view, row)


def _claim(key: str) -> bool:
    submissions = Submission.objects.using(using := write_alias())
    try:
        with transaction.atomic(using):
            submissions.create(id=key)
    except IntegrityError:
        return False
    submissions.filter(created_at__lt=times.now(-_KEEP)).delete()
    return True


def _answer(
    request: HttpRequest, view: Callable[[], HttpResponse], row: QuerySet[Submission]
) -> HttpResponse:
    response = None
    try:
        return (response := view())
    finally:
        if isinstance(response, HttpResponseRedirect):
            answer = {"url": response.url, "messages": _take_messages(request)}
            row.update(answer=answer)
            _add_messages(request, answer)
        else:
            row.delete()


def _repeat(request: HttpRequest, answer: dict[str, Any]) -> HttpResponse:
    _take_messages(request)  # They may already include those of the first answer.
    _add_messages(request, answer)
    return HttpResponseRedirect(answer["url"])


def _take_messages(request: HttpRequest) -> list[tuple[int, str]]:
    return [(message.level, str(message.message)) for message in messages.get_messages(request)]


def _add_messages(request: HttpRequest, answer: dict[str, Any]) -> None:
    for level, text in answer["messages"]:
        messages.add_message(request, level, text)
