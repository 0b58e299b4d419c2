"""The Prometheus endpoint. A scrape reads the last status, and never touches a role."""

import ipaddress
import socket
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import psutil
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qfleet.runs.roles import ROLES, Role
from qfleet.runs.status import METRICS, Bottleneck, Count, State, Status, advised_actors
from qfleet_core.config_sections import MetricsConfig
from qfleet_core.errors import BadInputError


def reachable_host(host: str) -> str:
    """The host to scrape. For "every interface", this machine's first outward address."""
    if host not in ("0.0.0.0", "::", ""):
        return host
    family, loopback = (socket.AF_INET6, "::1") if host == "::" else (socket.AF_INET, "127.0.0.1")
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    addresses = (
        ipaddress.ip_address(each.address)
        for name, interface in psutil.net_if_addrs().items()
        for each in interface
        if name in up and each.family == family
    )
    return next((str(a) for a in addresses if not (a.is_loopback or a.is_link_local)), loopback)


def _labelled(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    help_text: str,
    label: str,
    values: Mapping[Any, float],
) -> Metric:
    family = kind(f"qfleet_{name}", help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _help(field: str) -> str:
    return Status.model_fields[field].description or ""


def _families(s: Status) -> Iterator[Metric]:
    """Labels take a fixed few values, so no number of actors or restarts adds a series."""
    counter, gauge = CounterMetricFamily, GaugeMetricFamily
    by_role: dict[str, dict[Role, float]] = defaultdict(dict)
    for field, metric in METRICS.items():
        name, value = metric.name or field, getattr(s, field)
        kind = counter if isinstance(metric, Count) else gauge
        if metric.role:
            by_role[name][metric.role] = value
        elif isinstance(value, dict):
            every = dict.fromkeys(ROLES if field == "restarts" else (), 0) | value
            yield _labelled(kind, name, _help(field), "role", every)
        elif value is not None:
            yield kind(f"qfleet_{name}", _help(field), value)
    for name, values in by_role.items():
        yield _labelled(gauge, name, "The busy share of the last ten seconds.", "role", values)
    if (advised := advised_actors(s)) is not None:
        yield gauge("qfleet_actors_advised", "Actors that would just feed the learner.", advised)
    states = {state: state == s.state for state in get_args(State)}
    yield _labelled(gauge, "state", "1 for the run's state.", "state", states)
    limits = {role.removesuffix("s"): role == s.bottleneck for role in get_args(Bottleneck)}
    yield _labelled(gauge, "bottleneck", "1 for the role that limits the run.", "role", limits)


class MetricsServer(Collector):
    """Serves `/metrics` from the moment it is made until `close`."""

    def __init__(self, config: MetricsConfig) -> None:
        assert config.port is not None
        self._status: Status | None = None
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(config.port, config.host, registry)
        except OSError as error:
            raise BadInputError(
                f"Cannot listen on metrics.host={config.host} and metrics.port={config.port}: "
                f"{error.strerror}. metrics.port=0 takes a free port."
            ) from None
        host = reachable_host(config.host)
        host = f"[{host}]" if ":" in host else host
        self.url = f"http://{host}:{self._server.server_port}/metrics"

    def show(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        return _families(self._status) if self._status else iter(())

    def close(self) -> None:
        self._server.socket.shutdown(socket.SHUT_RDWR)  # or it would look up only twice a second
        self._server.shutdown()
        self._server.server_close()
