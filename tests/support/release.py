"""The last release's files, taken from the git history."""

import subprocess
from pathlib import Path

import pytest

RELEASE = "77cbd39"


def extract(folder, *paths):
    command = ["git", "archive", RELEASE, *paths]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("The release is taken from the git history, which is not here.")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder
