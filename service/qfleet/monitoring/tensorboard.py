"""Statuses as TensorBoard event files.

Such a file is a row of checksummed records, each one `Event` message of TensorBoard's event.proto.
Its writer libraries only append to files of their own, which neither a lease nor a bucket allows.
"""

import struct
from collections.abc import Sequence

import google_crc32c

from qfleet.runs.status import Status

_TAGS = {
    "train_score": "score/training",
    "loss": "learning/loss",
    "q_mean": "learning/q_mean",
    "td_error": "learning/td_error",
    "gradient_norm": "learning/gradient_norm",
    "exploration": "learning/exploration",
    "env_steps_per_second": "speed/env_steps_per_second",
    "samples_per_second": "speed/samples_per_second",
    "learner_busy": "speed/learner_busy",
    "actors_busy": "speed/actors_busy",
    "actors": "speed/actors",
    "replay_size": "replay/transitions",
    "replay_bytes": "replay/bytes",
}
_EVALUATION_TAGS = {"last_eval_score": "score/evaluation", "eval_score": "score/best"}
_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_SESSION_START = b"\x08\x01"
_FLOAT32_MAX = 3.4e38


def session_start(status: Status) -> bytes:
    """Makes TensorBoard drop what it has read from this step on, which a resume rolled back."""
    return _event(status, _field(_SESSION_LOG, _SESSION_START))


def scalars(status: Status, evaluated: bool) -> bytes:
    """The status's numbers at its env step, with the evaluation's if one has just finished."""
    summary = b""
    for name, tag in (_TAGS | _EVALUATION_TAGS if evaluated else _TAGS).items():
        if (value := getattr(status, name)) is not None:
            number = struct.pack("<f", min(max(value, -_FLOAT32_MAX), _FLOAT32_MAX))
            summary += _field(1, _field(1, tag.encode()) + b"\x15" + number)
    return _event(status, _field(_SUMMARY, summary))


def event_file(events: Sequence[bytes]) -> bytes:
    lengths_and_events = (
        part
        for event in (_field(_FILE_VERSION, b"brain.Event:2"), *events)
        for part in (struct.pack("<Q", len(event)), event)
    )
    return b"".join(part + _masked_checksum(part) for part in lengths_and_events)


def _event(status: Status, content: bytes) -> bytes:
    return b"\x09" + struct.pack("<d", status.time) + b"\x10" + _varint(status.env_steps) + content


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number & 127 | 128]) + _varint(number >> 7) if number > 127 else bytes([number])


def _masked_checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
