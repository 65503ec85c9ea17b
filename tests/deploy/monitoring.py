"""A real Prometheus with Compose's configuration, and the dashboard and alert queries."""

import json
import math
import re
import shutil
import urllib.parse
from contextlib import contextmanager

import yaml

from tests.deploy.support import CHART, DEPLOY, run_daemon, wait_until
from tests.support.server import fetch_url, find_free_port

ALERTS = CHART / "files" / "alerts.yml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
PANELS = json.loads((CHART / "files" / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
# Each alert's expression without its threshold. If that is empty, the alert can never fire.
QUERIES += [re.sub(r"(>|==) [\d.]+\s*$", "", rule["expr"]) for rule in RULES.values()]


@contextmanager
def run_prometheus(servers, directory, generate_load=lambda: None):
    """Call `generate_load` until `servers` have been scraped; yield a PromQL query function."""
    config = yaml.safe_load((DEPLOY / "compose" / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    (directory / "prometheus.yml").write_text(json.dumps(config))
    targets = [server.metrics_address for server in servers]
    (directory / "targets.yml").write_text(json.dumps([{"targets": targets}]))
    shutil.copy(ALERTS, directory)
    address = f"127.0.0.1:{find_free_port()}"

    def run_query(query):
        query = re.sub(r"\$(instance|channel)", ".*", query).replace("$__rate_interval", "1m")
        body = fetch_url(f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}")
        values = (float(series["value"][1]) for series in json.loads(body)["data"]["result"])
        return list(filter(math.isfinite, values))

    with run_daemon(
        "prometheus",
        f"--config.file={directory}/prometheus.yml",
        f"--storage.tsdb.path={directory}/series",
        f"--web.listen-address={address}",
        log_path=directory / "prometheus.log",
    ):
        wait_until(lambda: generate_load() or run_query("count_over_time(amserve_streams[1m]) > 5"))
        yield run_query
