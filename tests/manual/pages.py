import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    """The fragments that GitHub gives to a page's headings."""
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.+)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def file_of(block):
    """The path that a block's first comment names, and whether the block is added to that file."""
    found = re.match(r"# ([\w/]+\.py)( \(add\))?\n", block)
    return found and (found[1], bool(found[2]))


@cache
def example(page, *numbers):
    """Run some of a page's blocks, or all that are not files of a project, as one module."""
    written = blocks(ROOT / "docs" / f"{page}.md", "python")
    names = {"__name__": f"manual_{page}"}
    for block in [written[number] for number in numbers] or [
        block for block in written if not file_of(block)
    ]:
        exec(block, names)
    return SimpleNamespace(**names)
