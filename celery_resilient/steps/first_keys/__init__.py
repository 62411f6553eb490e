"""The keys that version 0.1 stored for a call, so that its jobs find their steps.

Such a key is `ast.unparse` of the call, masked. Both the interpreter and the masking rules went into it, so
this package holds each interpreter's way of writing an f-string, and those rules. None of it may change.
"""

import ast
from functools import partial

from celery_resilient.steps.calls import Spelling
from celery_resilient.steps.first_keys.fstrings import Quoting, unparse
from celery_resilient.steps.first_keys.masking import mask_text


def _key(quoting: Quoting, function: str, callee: str, subject: ast.expr) -> str:
    return mask_text(f"{function}: {callee} {unparse(quoting, subject).removeprefix('lambda: ')}")


SPELLINGS = tuple(Spelling(partial(_key, quoting), partial(unparse, quoting)) for quoting in Quoting)
