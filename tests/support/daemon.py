"""One of the two daemons, run against a local cluster."""

import contextlib
import http.client
import json
import socket

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_for


class Daemon:
    """A service of the cluster, so that it ends with it even if the test run is killed."""

    metric_prefix = ""

    def __init__(self, cluster, name, argv, metrics_port):
        self._cluster = cluster
        self._name = name
        self._metrics_port = metrics_port
        self.argv = argv

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, failure, *_):
        self.stop()
        if failure:
            print(self.log)

    def start(self):
        """Return once it is ready."""
        self.launch()
        self.wait_until_ready()

    def launch(self):
        """Start it without waiting."""
        self._cluster.start(self._name, self.argv, self._cluster.environment)

    def wait_until_ready(self):
        self._cluster.wait_until(self._name, lambda: self.probe("/readyz")[0] == 200)

    def stop(self):
        """SIGTERM, and wait for it to end."""
        self._cluster.stop(self._name, grace_s=30)

    def kill(self):
        """SIGKILL, and wait for it to end."""
        self._cluster.stop(self._name, grace_s=0)

    @property
    def pid(self):
        process = self._cluster.process(self._name)
        return process.pid if process else None

    @property
    def log(self):
        return self._cluster.log(self._name).read_text(errors="replace")

    def records(self, message):
        """The JSON log records with this message."""
        lines = [line for line in self.log.split("\n")[:-1] if line.startswith("{")]
        return [record for record in map(json.loads, lines) if record["message"] == message]

    def probe(self, path):
        """The HTTP status and body; (None, "") when nothing answers."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1")) as connection:
            try:
                connection.sock = self._connect(self._metrics_port)
                connection.request("GET", path)
                response = connection.getresponse()
                return response.status, response.read().decode()
            except OSError:
                return None, ""

    def metric(self, name, **labels):
        """The sum of the series of this metric that have these labels."""
        text = wait_for(lambda: self.probe("/metrics")[1], what="its metrics")
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == self.metric_prefix + name and labels.items() <= sample.labels.items()
        )

    def _connect(self, port):
        with self._cluster.entered():
            return socket.create_connection(("127.0.0.1", port), timeout=30)
