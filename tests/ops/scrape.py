"""Reading metrics over HTTP."""

from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

fetch = build_opener(ProxyHandler({})).open  # loopback, whatever $http_proxy says


class Scrape:
    """What ``/metrics`` says now. It stands in for a registry in `tests.kit.metric`."""

    def __init__(self, port):
        with fetch(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
            self.text = response.read().decode()

    def collect(self):
        return text_string_to_metric_families(self.text)
