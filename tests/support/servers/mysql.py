from .base import HOST
from .mariadb import MariaDB
from .programs import find_program


class MySQL(MariaDB):
    """Oracle's MySQL. Debian does not ship it, so only `--database=mysql` asks for it."""

    def _program(self):
        return (
            find_program("mysqld", package="mysql-server"),
            "--no-defaults",
            f"--datadir={self.directory}/data",
        )

    def _prepare(self):
        self._run(*self._program(), "--initialize-insecure")

    def _launch(self):
        self._spawn(
            *self._program(),
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.directory}/socket",
            "--mysqlx=OFF",
            "--skip-log-bin",
            f"--innodb-flush-log-at-trx-commit={1 if self.durable else 2}",
        )
