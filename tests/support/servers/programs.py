"""Finding the programs that tests need."""

import os
import shutil

# Servers are often installed where an ordinary user's PATH does not look.
SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/opt/homebrew/sbin")


class MissingProgram(Exception):
    """A program is not installed. The message says how to get it."""


def find_program(*names, package, prefer=()):
    """Return the path of the first of `names` that is installed, looking in `prefer` before PATH."""
    folders = os.pathsep.join([*map(str, prefer), *os.get_exec_path(), *SYSTEM_FOLDERS])
    for name in names:
        if path := shutil.which(name, path=folders):
            return path
    raise MissingProgram(
        f"{names[0]} is not installed. Get it with `apt-get install {package}`, or your system's equivalent."
    )
