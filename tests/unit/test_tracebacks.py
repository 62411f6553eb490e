import traceback

import pytest

from celery_resilient.execution import tracebacks
from celery_resilient.execution.tracebacks import formatted


def plain(number):
    raise KeyError(number)


def caused(number):
    raise ValueError(number) from raised(plain, number)


def during(number):
    try:
        caused(number)
    except ValueError:
        {}[number]


def suppressed(number):
    try:
        plain(number)
    except KeyError:
        raise ValueError(number) from None


def grouped(number):
    raise ValueError(number) from ExceptionGroup("several", [raised(during, number)])


def circular(number):
    first, second = KeyError(number), ValueError(number)
    first.__cause__, second.__cause__ = second, first
    raise first


def raised(function, number):
    try:
        function(number)
    except Exception as error:
        return error


@pytest.mark.parametrize("function", [plain, caused, during, suppressed, grouped, circular])
def test_a_remembered_stack_reads_as_the_standard_librarys_with_each_errors_own_message(function):
    for error in (raised(function, 1), raised(function, 2)):
        assert formatted(error) == "".join(traceback.format_exception(error))


def test_without_messages_keeps_the_stack_of_a_killed_process():
    error = TimeoutError("its message")
    error.__cause__ = tracebacks.Stack('File "shop.py", line 3 in stuck')
    text = tracebacks.without_messages(error)
    assert text.startswith('File "shop.py", line 3 in stuck')
    assert text.endswith("TimeoutError\n")
