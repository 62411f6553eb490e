from tests.project import config
from tests.settings import *  # noqa: F403

globals().update(config.read()["django"])
