"""The pytest plugin. It is outside the package, so a project that does not use it imports nothing."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from celery_resilient.testing.kit import Kit

_KIT = pytest.StashKey["Kit"]()


@pytest.fixture
def resilient(request: pytest.FixtureRequest, db: None) -> Iterator["Kit"]:
    """Catch every Celery task that the test starts, and run it when the test says so."""
    from celery_resilient.testing.kit import Kit

    with Kit.installed() as kit:
        request.node.stash[_KIT] = kit
        yield kit


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Checked here and not in the fixture's teardown, so that the test fails instead of erring."""
    kit = item.stash.get(_KIT, None)
    try:
        yield
    except BaseException:
        if kit and (surprises := kit.surprises()):
            item.add_report_section("call", "celery-resilient", surprises)
        raise
    kit = item.stash.get(_KIT, None)
    if kit and (surprises := kit.surprises()):
        pytest.fail(surprises, pytrace=False)
