"""Telling Prometheus where the runs on a Redis board serve their metrics (`http_sd_configs`)."""

import json
import socket
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from qfleet.runs.status import Status
from qfleet_core.errors import BadInputError

_LOST_LISTED_SECONDS = 3600
"""A lost run stays a target for this long, so that its failing scrapes raise an alert."""


def targets(runs: Mapping[str, Status]) -> list[dict[str, Any]]:
    """One group a run. `instance` is its name, so that its series go on across a resume."""
    by_address = {}
    # A port that a lost run has left may be another's by now, so the latest status wins.
    for name, status in sorted(runs.items(), key=lambda run: run[1].time):
        lately_lost = status.state == "lost" and time.time() - status.time < _LOST_LISTED_SECONDS
        if not status.metrics_url or not (status.live or lately_lost):
            continue
        url = urlsplit(status.metrics_url)
        elsewhere = status.trainer and status.trainer.host != socket.gethostname()
        if not (elsewhere and url.hostname in ("127.0.0.1", "::1", "localhost")):
            by_address[url.netloc] = {"instance": name, "run": name, "env": status.env_id}
    return [{"targets": [address], "labels": labels} for address, labels in by_address.items()]


def server(runs: Callable[[], Mapping[str, Status]], host: str, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            try:
                body = json.dumps(targets(runs())).encode()
            except (OSError, ValidationError):
                # On an error Prometheus keeps the targets that it has.
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "The run board cannot be read")
                return
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
            """Only errors are worth a line."""

    try:
        return ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise BadInputError(
            f"Cannot listen on --host {host} and --port {port}: {error.strerror}."
        ) from None
