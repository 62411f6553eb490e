"""Read from a traceback which code raised or caught an error."""

import sys
import traceback
from pathlib import PurePath
from types import FrameType

from celery_resilient.classify.attributes import read


def raising_frame(error: BaseException) -> FrameType | None:
    frames = [frame for frame, _ in traceback.walk_tb(read(error, "__traceback__"))]
    return frames[-1] if frames else None


def catching_frame(error: BaseException | None) -> FrameType | None:
    frame: FrameType | None = read(error, "__traceback__", "tb_frame")
    return frame


def package_of(frame: FrameType) -> str:
    """Return the name of the top-level package that the frame's code belongs to."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def raised_by_library(error: BaseException) -> bool:
    frame = raising_frame(error)
    return frame is not None and is_library(frame)


def is_library(frame: FrameType) -> bool:
    """Return whether the frame's code is in the standard library or in an installed package."""
    # The frames of a compiled extension give only a relative source path, so the module's file comes first.
    folders = PurePath(frame.f_globals.get("__file__") or frame.f_code.co_filename).parts
    return (
        package_of(frame) in sys.stdlib_module_names
        or "site-packages" in folders
        or "dist-packages" in folders
    )
