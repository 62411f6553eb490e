"""Procrastinate on PostgreSQL. Run as a module, it sends jobs, or with no arguments works on them."""

import sys

from procrastinate import App, PsycopgConnector

from bench.jobs import marks
from tests.project import config

URL = "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**config.read()["django"]["DATABASES"]["default"])
AT_ONCE = 8

app = App(connector=PsycopgConnector(conninfo=URL))


@app.task(name="succeed")
async def succeed(number):  # Its async tasks are faster than those that it runs in threads.
    marks.mark()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        app.run_worker(concurrency=AT_ONCE)
    else:
        with app.open():
            app.schema_manager.apply_schema()
            app.tasks[sys.argv[1]].batch_defer(*({"number": number} for number in range(int(sys.argv[2]))))
