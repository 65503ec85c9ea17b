"""A real `amserve serve` process on loopback."""

import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

AMSERVE = [sys.executable, "-m", "amserve"]

# Below the ephemeral port range, so that a port stays free while its server restarts.
_candidate_ports = itertools.count(random.SystemRandom().randrange(10_000, 29_000))


def find_free_port():
    """Return an unbound loopback port that this process has not returned before."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_candidate_ports)))
            return port


def fetch_url(url, timeout=60):
    """Return the body of `url` as text, ignoring proxy variables. `timeout` is in seconds."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=timeout) as response:
        return response.read().decode()


class Server:
    """A server process that keeps its addresses across restarts.

    Args:
        data: Data directory, or None for `--in-memory`.
        *flags: Additional arguments of `amserve serve`.
        env: Additional environment variables.
        command: Executable and arguments that precede `serve`.

    Attributes:
        address: HOST:PORT of the gRPC listener.
        http_address: URL of the HTTP listener, with https:// if `flags` enable TLS.
    """

    def __init__(self, data=None, *flags, env=None, command=AMSERVE):
        self.flags = [*(["--data", str(data)] if data else ["--in-memory"]), *map(str, flags)]
        self.env = os.environ | (env or {})
        self.command = command
        self.address = f"127.0.0.1:{find_free_port()}"
        self._scheme = "https" if "--tls-cert" in self.flags else "http"
        self.http_address = f"{self._scheme}://127.0.0.1:{find_free_port()}"
        self.log = []
        self.process = self._log_reader = None

    def spawn_process(self):
        """Start the process without waiting until it listens."""
        addresses = ["--listen", self.address, "--metrics", "127.0.0.1:0"]
        addresses += ["--http", self.http_address.partition("://")[2]]
        command = [*self.command, "serve", *addresses, "--log-format", "json", *self.flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=self.env)

    def start(self):
        """Start the process and wait for its `serving` log event."""
        self.spawn_process()
        for line in self.process.stderr:
            self.log.append(line)
            if line.startswith("{") and (event := json.loads(line))["event"] == "serving":
                self.address, self.metrics_address = event["address"], event["metrics"]
                self.http_address = event["http"] and f"{self._scheme}://{event['http']}"
                self._log_reader = threading.Thread(
                    target=self.log.extend, args=[self.process.stderr], daemon=True
                )
                self._log_reader.start()
                return self
        self.process.wait()
        raise RuntimeError(f"the server did not start:\n{''.join(self.log)}")

    def stop(self, signal_number=signal.SIGTERM):
        """Send `signal_number`, wait for the process to exit and return its exit code."""
        self.process.send_signal(signal_number)
        exit_code = self.process.wait(60)
        if self._log_reader:
            self._log_reader.join()
        self.process.stderr.close()
        return exit_code

    def kill(self):
        return self.stop(signal.SIGKILL)

    def read_metric(self, name, **labels):
        """Return the sum of the samples of metric `name` whose labels include `labels`."""
        exposition = fetch_url(f"http://{self.metrics_address}/metrics")
        return sum(
            sample.value
            for family in text_string_to_metric_families(exposition)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
