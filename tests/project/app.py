from tests.project import config

app = config.make_app(config.read())
