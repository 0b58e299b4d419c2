"""Storage against object stores that misbehave as the real ones can."""

import itertools
import time
from http.server import BaseHTTPRequestHandler
from unittest import mock

import fsspec
import pytest
import s3fs

from qfleet.runs import storage as storage_module
from qfleet.runs.lease import Lease
from qfleet.runs.storage import Storage
from servers import http_server, s3_at, silent_server

SIZE = 3000


def changing_object(cut_short=0):
    """An S3 whose one object is rewritten after each download. The first few break off."""
    downloads = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self, size=SIZE):
            self.send_response(200)
            self.send_header("Content-Length", str(size))
            self.end_headers()

        def do_GET(self):
            version = next(downloads)
            first, last = self.headers.get("Range", f"bytes=0-{SIZE - 1}")[6:].split("-")
            self.do_HEAD(size := int(last) - int(first) + 1)
            self.wfile.write(bytes([version]) * (size // 2 if version < cut_short else size))

    return http_server(Handler)


@pytest.mark.parametrize("broken_downloads", [0, 2])
def test_a_large_read_gives_one_whole_version_even_if_downloads_break_off(
    broken_downloads, monkeypatch
):
    monkeypatch.setattr(s3fs.S3FileSystem, "default_block_size", SIZE // 3)
    with changing_object(broken_downloads) as url, s3_at(url):
        assert Storage("s3://bucket").read("file") == bytes([broken_downloads]) * SIZE


@pytest.mark.parametrize("call", ["read", "exists", "names", "delete", "write"])
def test_a_bucket_that_never_answers_is_an_error_that_names_the_file(call, monkeypatch):
    monkeypatch.setattr(storage_module, "_ANSWER_SECONDS", 0.2)
    arguments = ["file", b""] if call == "write" else ["file"]
    with (
        silent_server() as url,
        s3_at(url),
        pytest.raises(OSError, match=r"s3://bucket/run/file: no answer in 0\.2 s"),
    ):
        getattr(Storage("s3://bucket/run"), call)(*arguments)


@pytest.fixture
def gcs(monkeypatch):
    """A mock of gcsfs that notes when each object is written, by a clock that only naps move."""
    naps, written = [], {}
    clock = mock.Mock(time, sleep=naps.append, monotonic=lambda: sum(naps))
    bucket = mock.Mock(**{"ls.return_value": [], "exists.return_value": False}, written=written)
    bucket.pipe_file = lambda path, *_, **__: written.setdefault(path, []).append(sum(naps))
    monkeypatch.setattr(storage_module, "time", clock)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda *_, **__: (bucket, "run"))
    return bucket


def test_gcs_gets_one_write_a_second_to_an_object_and_others_do_not_wait(gcs):
    storage = Storage("gs://run")
    for name in ["status", "a", "b", "status", "a", "status"]:
        storage.write(name, b"")
    assert gcs.written == {"run/status": [0, 1, 2], "run/a": [0, 1], "run/b": [0]}


def test_a_lease_on_gcs_lasts_long_enough_to_be_renewed_at_that_pace(gcs):
    gcs.pipe_file = mock.Mock()
    Lease(Storage("gs://run"), 1, print).close()
    assert b'"seconds":5.0' in gcs.pipe_file.call_args_list[0].args[1]
