"""The Prometheus endpoint. A scrape reads the last status, and never touches a role."""

import ipaddress
import socket
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import psutil
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qfleet.runs.status import Bottleneck, Role, State, Status, advised_actors
from qfleet_core.config_sections import MetricsConfig
from qfleet_core.errors import BadInputError

# Fields of `Status`, by the name of their metric.
COUNTERS = {
    "env_steps": "env_steps",
    "frames": "frames",
    "updates": "updates",
    "samples": "samples",
    "episodes": "episodes",
    "evaluations": "evaluations",
    "train_seconds": "train_seconds",
    "cost_dollars": "dollars",
    "replay_memory_evictions": "evicted_for_memory",
    "replay_stale_priorities": "stale_priorities",
}
GAUGES = {
    "progress_ratio": "progress",
    "env_steps_per_second": "env_steps_per_second",
    "samples_per_second": "samples_per_second",
    "train_score": "train_score",
    "eval_best_score": "eval_score",
    "eval_last_score": "last_eval_score",
    "loss": "loss",
    "q_mean": "q_mean",
    "td_error": "td_error",
    "gradient_norm": "gradient_norm",
    "exploration": "exploration",
    "samples_per_insert": "samples_per_insert",
    "weight_lag_updates": "weight_lag_updates",
    "actors": "actors",
    "actors_silent": "actors_silent",
    "actors_wanted": "actors_wanted",
    "checkpoint_age_seconds": "checkpoint_age_seconds",
    "replay_transitions": "replay_size",
    "replay_bytes": "replay_bytes",
    "replay_budget_bytes": "replay_budget_bytes",
    "learner_cache_bytes": "cache_bytes",
    "replay_age_seconds": "replay_age_seconds",
    "gpu_busy_ratio": "gpu_busy",
    "gpu_memory_used_bytes": "gpu_used_bytes",
    "gpu_memory_limit_bytes": "gpu_total_bytes",
}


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
    for kind, names in ((counter, COUNTERS), (gauge, GAUGES)):
        for name, field in names.items():
            if (value := getattr(s, field)) is not None:
                yield kind(f"qfleet_{name}", _help(field), value)
    if (advised := advised_actors(s)) is not None:
        yield gauge("qfleet_actors_advised", "Actors that would just feed the learner.", advised)
    states = {state: state == s.state for state in get_args(State)}
    yield _labelled(gauge, "state", "1 for the run's state.", "state", states)
    limits = {role.removesuffix("s"): role == s.bottleneck for role in get_args(Bottleneck)}
    yield _labelled(gauge, "bottleneck", "1 for the role that limits the run.", "role", limits)
    shares = {"actor": s.actors_busy, "learner": s.learner_busy, "replay": s.replay_busy}
    yield _labelled(gauge, "busy_ratio", "The busy share of the last ten seconds.", "role", shares)
    restarts = dict.fromkeys(get_args(Role), 0) | s.restarts
    yield _labelled(counter, "restarts", _help("restarts"), "role", restarts)
    for field in ("busy_seconds", "waiting_seconds"):
        yield _labelled(counter, field, _help(field), "role", getattr(s, field))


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
        self._server.shutdown()
        self._server.server_close()
