import secrets
import socket
import uuid

import amqp
import httpx

from .base import HOST, Server, free_port
from .programs import find_program

PACKAGE = "rabbitmq-server"

# The node's syslog client binds a UDP port on every interface, even when nothing logs to it.
SYSLOG_ON_LOOPBACK = "{syslog, [{protocol, {rfc3164, udp, [{ip, {127,0,0,1}}]}}]}"


class RabbitMQ(Server):
    """A RabbitMQ node that shares nothing with any other, not even Erlang's port mapper.

    `config` holds extra lines for rabbitmq.conf, such as "consumer_timeout = 2000". `advanced` holds the
    settings that this file does not know, such as {"channel_tick_interval": 500}.

    On RabbitMQ 3.10, a quorum queue that is only a second or two old comes back from `kill()` empty and
    unusable. Six seconds between declaring it and the first kill are enough.
    """

    not_ready = (OSError, amqp.AMQPError, httpx.HTTPError)

    def __init__(self, *, config=(), advanced=None):
        super().__init__()
        self.config = config
        self.advanced = advanced or {}
        self.management_port = free_port()
        self._epmd_port = free_port()
        self._distribution_port = free_port()

    @property
    def url(self):
        return self._url_of("/")

    def fresh_url(self):
        """Return the URL of a new virtual host."""
        vhost = uuid.uuid4().hex[:12]
        self.api("PUT", f"vhosts/{vhost}")
        self.api("PUT", f"permissions/{vhost}/guest", {"configure": ".*", "write": ".*", "read": ".*"})
        return self._url_of(vhost)

    def api(self, method, path, body=None):
        """Call the management API, which answers in milliseconds where rabbitmqctl takes a second."""
        url = f"http://{HOST}:{self.management_port}/api/{path}"
        options = {"auth": ("guest", "guest"), "timeout": 30, "trust_env": False}
        return httpx.request(method, url, json=body, **options).raise_for_status()

    def close(self):
        self.kill()  # A clean shutdown spends seconds on data that is about to be deleted.
        super().close()

    def _url_of(self, vhost):
        return f"amqp://guest:guest@{HOST}:{self.port}/{vhost}"

    def _prepare(self):
        self._write(".erlang.cookie", secrets.token_hex())
        self._write("enabled_plugins", "[rabbitmq_management].")
        self._write("rabbitmq-env.conf")
        terms = ", ".join(f"{{{name}, {value}}}" for name, value in self.advanced.items())
        self._write("advanced.config", f"[{{rabbit, [{terms}]}}, {SYSLOG_ON_LOOPBACK}].")
        self._write(
            "rabbitmq.conf",
            f"listeners.tcp.default = {HOST}:{self.port}",
            f"management.tcp.ip = {HOST}",
            f"management.tcp.port = {self.management_port}",
            *self.config,
        )

    def _environment(self):
        return super()._environment() | {
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self._epmd_port),
            # An epmd that Erlang started by itself would be a daemon, and outlive the node.
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": f"resilient-{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONF_ENV_FILE": f"{self.directory}/rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": f"{self.directory}/rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": f"{self.directory}/advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{self.directory}/enabled_plugins",
            "RABBITMQ_MNESIA_BASE": f"{self.directory}/data",
            "RABBITMQ_LOG_BASE": str(self.directory),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",  # Several nodes may share the cores.
            "RUNNING_UNDER_SYSTEMD": "true",  # Makes the start script exec the node, so signals reach it.
        }

    def _launch(self):
        # The script on Debian's PATH is a wrapper that switches to the system's own user and folders.
        server = find_program("rabbitmq-server", package=PACKAGE, prefer=["/usr/lib/rabbitmq/bin"])
        self._spawn(find_program("epmd", package=PACKAGE))
        self._wait_for(lambda: socket.create_connection((HOST, self._epmd_port)).close())
        self._spawn(server)

    def _ping(self):
        socket.create_connection((HOST, self.port)).close()
        self.api("GET", "vhosts")
        with amqp.Connection(f"{HOST}:{self.port}"):
            pass
