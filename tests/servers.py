"""Real servers, on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer

import pytest

PASSWORD = "hunter2-not-for-logs"
# Above Ray's workers' ports and below those that Linux hands out, in a block for each process.
_FIRST_PORT = 20_000 + os.getpid() % 127 * 100
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 100))


def wait_for(condition, seconds=120):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return value


def program(name):
    if path := shutil.which(name):
        return path
    return (pytest.fail if os.getenv("CI") else pytest.skip)(f"{name} is not installed")


def free_port():
    """One that tests running alongside will not take before it is used."""
    for port in itertools.islice(_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"the 100 ports from {_FIRST_PORT} are all in use")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    def __init__(self, port, *line):
        self.port, self.line = port, list(map(str, line))

    def start(self):
        self.process = subprocess.Popen(
            self.line, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )
        wait_for(lambda: listening(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, f"{self.line[0]} did not start"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


def redis_server(certificate=None, key=None):
    port = free_port()
    listen = ["--port", port]
    if certificate:
        listen = ["--port", 0, "--tls-port", port, "--tls-auth-clients", "no"]
        listen += ["--tls-cert-file", certificate, "--tls-key-file", key]
    options = ["--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD]
    server = Server(port, program("redis-server"), *listen, *options)
    server.url = f"redis://:{PASSWORD}@127.0.0.1:{port}/0"
    if certificate:
        server.url = server.url.replace("redis:", "rediss:") + f"?ssl_ca_certs={certificate}"
    return server


@contextmanager
def http_server(handler):
    """Gives its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def silent_server():
    """Gives a URL that takes connections and never answers, as a frozen process does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def s3_at(url):
    """Sends every s3:// request to this server."""
    import s3fs

    settings = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in settings.items():
                patch.setenv(name, value)
            yield
    finally:
        s3fs.S3FileSystem.clear_instance_cache()


@contextmanager
def s3_server():
    """Gives the URL of an empty bucket."""
    import s3fs

    port = free_port()
    line = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with Server(port, *line), s3_at(f"http://127.0.0.1:{port}"):
        s3fs.S3FileSystem().mkdir("bucket")
        yield "s3://bucket"
