"""The Prometheus endpoint. A scrape reads the last status, and never touches a role."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qfleet.status import Role, State, Status
from qfleet_core.config import MetricsConfig
from qfleet_core.errors import BadInputError

# Fields of `Status`, by the name of their metric.
COUNTERS = {
    "env_steps": "env_steps",
    "updates": "updates",
    "samples": "samples",
    "episodes": "episodes",
    "evaluations": "evaluations",
    "train_seconds": "train_seconds",
    "replay_memory_evictions": "evicted_for_memory",
    "replay_stale_priorities": "stale_priorities",
}
GAUGES = {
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
    "actors_wanted": "actors_wanted",
    "checkpoint_age_seconds": "checkpoint_age_seconds",
    "replay_transitions": "replay_size",
    "replay_bytes": "replay_bytes",
    "replay_budget_bytes": "replay_budget_bytes",
    "learner_cache_bytes": "cache_bytes",
    "learner_busy_ratio": "learner_busy",
    "actors_busy_ratio": "actors_busy",
}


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
        host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"http://{host}:{self._server.server_port}/metrics"

    def show(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        if (status := self._status) is None:
            return
        for family, names in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for name, field in names.items():
                if (value := getattr(status, field)) is not None:
                    yield family(
                        f"qfleet_{name}", Status.model_fields[field].description or "", value
                    )
        states = GaugeMetricFamily("qfleet_state", "1 for the run's state.", labels=["state"])
        for state in get_args(State):
            states.add_metric([state], float(state == status.state))
        yield states
        restarts = CounterMetricFamily("qfleet_restarts", "Roles replaced.", labels=["role"])
        for role in get_args(Role):
            restarts.add_metric([role], status.restarts.get(role, 0))
        yield restarts

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
