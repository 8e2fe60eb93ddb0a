"""The Grafana dashboard as data, and a real Prometheus that is asked its queries as Grafana would ask them."""

import contextlib
import json
import re
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import yaml

from tests.deployment.manifests import K8S, free_ports, installed
from tests.running import PATIENCE, eventually

DASHBOARD = json.loads((K8S / "components/dashboard/stopline.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
FILTERS = {item["name"]: item for item in DASHBOARD["templating"]["list"] if item["type"] == "query"}


class Prometheus:
    def __init__(self, port):
        self._port = port

    def ask(self, path, **form):
        url = f"http://127.0.0.1:{self._port}/api/v1/{path}?{urllib.parse.urlencode(form)}"
        try:
            with urllib.request.urlopen(url, timeout=PATIENCE) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            with error:
                raise AssertionError(error.read().decode()) from None

    def value(self, query):
        """None while Prometheus is starting, or has no such series."""
        with contextlib.suppress(OSError, AssertionError):
            return next((float(series["value"][1]) for series in self.ask("query", query=query)["result"]), None)

    def wait_for_scrapes(self, count, targets):
        """Until every target has been scraped this many times from now on."""
        query = f"min(sum_over_time(up[1h])) and count(up) == {targets}"
        eventually(lambda: self.value(query), "the first scrapes")
        most = self.value("max(sum_over_time(up[1h]))")
        eventually(lambda: self.value(query) > most + count, "the scrapes")

    def last_good_time(self):
        """A recent time at which every target's last scrape had succeeded. On a busy machine, some time out."""

        def attempt():
            at = time.time() - 2
            return self.ask("query", query="min(up) == 1", time=at)["result"] and at

        return eventually(attempt, "a good scrape of every target")

    def choices(self, name, **chosen):
        """What a filter's menu offers."""
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", FILTERS[name]["query"]).groups()
        return self.ask(f"label/{label}/values", **{"match[]": _filled(selector, chosen)})

    def shown(self, panel, at, seconds, **chosen):
        """A panel's values at one time by their legends, where the time range and the rate interval are `seconds`."""
        values = {}
        for target in panel["targets"]:
            query = _filled(target["expr"], chosen | dict.fromkeys(("__range", "__rate_interval"), f"{seconds}s"))
            if target["instant"]:
                found = self.ask("query", query=query, time=at)["result"]
            else:
                found = self.ask("query_range", query=query, start=at, end=at, step=15)["result"]
            for series in found:
                legend = _legend(target["legendFormat"], series["metric"])
                assert legend not in values, f"two lines of {panel['title']} have one name"
                values[legend] = float((series.get("value") or series["values"][0])[1])
        return values


def _filled(query, chosen):
    variables = {name: item["allValue"] for name, item in FILTERS.items()} | chosen
    return re.sub(r"\$(\w+)", lambda match: variables[match[1]], query)


def _legend(pattern, labels):
    return re.sub(r"\{\{(\w+)\}\}", lambda match: labels.get(match[1], ""), pattern).strip()


@contextlib.contextmanager
def scraping(folder, targets):
    """`targets` maps each address to the labels that service discovery would give it."""
    [port] = free_ports(1)
    groups = [{"targets": [address], "labels": labels} for address, labels in targets.items()]
    job = {"job_name": "stopline", "scrape_interval": "250ms", "static_configs": groups}
    (folder / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    command = [installed("prometheus/bin/prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            yield Prometheus(port)
        finally:
            process.kill()
