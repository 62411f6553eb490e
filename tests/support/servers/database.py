"""What the SQL servers share."""

import uuid

from .base import HOST, Server


class DatabaseServer(Server):
    engine: str
    scheme: str
    user: str
    default_database: str

    @property
    def url(self):
        return self.url_of(self.default_database)

    def url_of(self, database):
        return f"{self.scheme}://{self.user}@{HOST}:{self.port}/{database}"

    def create_database(self):
        """Create an empty database and return its entry for Django's `DATABASES`."""
        name = f"db_{uuid.uuid4().hex[:12]}"
        self.execute(f"CREATE DATABASE {name}")
        return {"ENGINE": self.engine, "NAME": name, "USER": self.user, "HOST": HOST, "PORT": self.port}

    def execute(self, sql):
        """Run one statement as the superuser, outside any transaction."""
        with self._connect() as connection, connection.cursor() as cursor:
            cursor.execute(sql)

    def _connect(self):
        raise NotImplementedError

    def _ping(self):
        self.execute("SELECT 1")
