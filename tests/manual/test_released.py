"""The released manual's examples, with the release's own tests of them, on today's code."""

from tests.manual.pages import blocks, file_of
from tests.support import release

TEST_PROJECT = ["tests/__init__.py", "tests/settings.py", "tests/urls.py"]
ABOUT_THE_TEXT = "link_leads_somewhere or every_public_name"

TEST_README = """
from shop.tasks import send_order

def test_one_order_succeeds_and_the_other_is_a_letter(resilient):
    sound, unsound = send_order.delay({"sku": "A1"}), send_order.delay({})
    resilient.drain()
    assert (sound.get(), resilient.letter(unsound).error_type) == ("A1", "KeyError")
"""


def test_the_released_examples_still_run(pytester):
    project = release.extract(pytester.path, "README.md", "docs", "tests/manual", *TEST_PROJECT)
    (project / "shop").mkdir()
    for block in [blocks(project / "README.md", "python")[1], *blocks(project / "docs/testing.md", "python")]:
        (project / file_of(block)[0]).write_text(block)
    pytester.makepyfile(test_readme=TEST_README)
    tests = ["tests/manual/test_examples.py", "test_reminders.py", "test_readme.py"]
    result = pytester.runpytest_subprocess("--ds=tests.settings", "-k", f"not ({ABOUT_THE_TEXT})", *tests)
    result.assert_outcomes(passed=16)
