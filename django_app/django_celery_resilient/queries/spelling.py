"""Alternative spellings of keys, and suggestions for misspelt names."""

import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches

from celery_resilient.core.text import label


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that is most like this one, in any case. `cutoff` is how alike, from 0 to 1."""
    folded = {each.lower(): each for each in known}
    near = get_close_matches(name.lower(), folded, 1, cutoff)
    return folded[near[0]] if near else None


def spellings(text: str) -> list[str]:
    """What "Order 7" may stand for. Listing them lets an index answer, which a case-blind match would not."""
    joined = {text, text.removeprefix("#").strip(), *(re.sub(r"[\s:_#-]+", joint, text) for joint in "-:_ ")}
    found = {label(form) for each in joined for form in (each, each.lower(), each.upper(), each.title())}
    with suppress(ValueError):
        found.add(str(uuid.UUID(text)))
    return sorted(found)


def key_endings(text: str) -> list[str]:
    """How a key such as "order-7" ends, if the text is only its number: "7" or "#7"."""
    number = re.fullmatch(r"#? ?(\d+)", text)
    return [separator + number[1] for separator in "-:_ #/"] if number else []
