"""Threads that save at the same time share a commit, and each gets its own answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_resilient.ledger import LedgerUnavailable
from django_celery_resilient.ledger.shared_commits import SharedCommit
from tests.support.stack import eventually


@pytest.mark.parametrize("fails", [False, True])
def test_those_that_come_during_a_write_go_together_in_the_next(fails):
    batches, may_end = [], threading.Event()

    @SharedCommit
    def double(numbers):
        batches.append(sorted(numbers))
        may_end.wait(30)
        if fails and len(batches) == 2:
            raise LedgerUnavailable
        return [2 * number for number in numbers]

    with ThreadPoolExecutor(4) as threads:
        first = threads.submit(double, 1)
        eventually(lambda: batches)
        others = [threads.submit(double, number) for number in (2, 3, 4)]
        eventually(lambda: len(double._gathered) == 3)
        may_end.set()
    assert (first.result(), double(5), batches) == (2, 10, [[1], [2, 3, 4], [5]])
    answers = [type(each.exception()) if fails else each.result() for each in others]
    assert answers == ([LedgerUnavailable] * 3 if fails else [4, 6, 8])
