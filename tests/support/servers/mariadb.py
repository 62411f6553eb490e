import pymysql

from .base import HOST
from .database import DatabaseServer
from .programs import find_program


class MariaDB(DatabaseServer):
    """MariaDB. Commits always survive `kill()`; with `durable` they also pay for an fsync.

    A process that uses it through Django calls `pymysql.install_as_MySQLdb()` first.
    """

    engine = "django.db.backends.mysql"
    scheme = "mysql"
    user = "root"
    default_database = "test"
    not_ready = (pymysql.OperationalError,)

    def __init__(self, *, durable=False):
        super().__init__()
        self.durable = durable

    def _options(self):
        return ["--no-defaults", f"--datadir={self.directory}/data", "--innodb-log-file-size=32M"]

    def _prepare(self):
        install = find_program("mariadb-install-db", package="mariadb-server")
        self._run(
            install, *self._options(), "--auth-root-authentication-method=normal", "--skip-name-resolve"
        )

    def _launch(self):
        self._spawn(
            find_program("mariadbd", package="mariadb-server"),
            *self._options(),
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.directory}/socket",
            "--skip-name-resolve",
            "--character-set-server=latin1",  # The default before 11.6, which many databases still have.
            f"--innodb-flush-log-at-trx-commit={1 if self.durable else 2}",
        )

    def _connect(self):
        return pymysql.connect(host=HOST, port=self.port, user=self.user, autocommit=True)
