"""Statuses as TensorBoard event files.

Its writers only append to files of their own, which neither a lease nor a bucket allows, and
tensorboardX's would load torch. So only its messages are used.
"""

import struct
from collections.abc import Sequence

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event as Event
from tensorboard.compat.proto.event_pb2 import SessionLog

from qfleet.runs.status import METRICS, Status

_FLOAT32_MAX = 3.4e38


def session_start(status: Status) -> Event:
    """Makes TensorBoard drop what it has read from this step on, which a resume rolled back."""
    start = SessionLog(status=SessionLog.START)
    return Event(wall_time=status.time, step=status.env_steps, session_log=start)


def scalars(status: Status, evaluated: bool) -> Event:
    """The status's numbers at its env step, with the evaluation's if one has just finished."""
    event = Event(wall_time=status.time, step=status.env_steps)
    for field, metric in METRICS.items():
        value = getattr(status, field)
        if metric.chart and value is not None and (evaluated or not field.endswith("eval_score")):
            number = min(max(value, -_FLOAT32_MAX), _FLOAT32_MAX)
            event.summary.value.add(tag=metric.chart, simple_value=number)
    return event


def event_file(events: Sequence[Event]) -> bytes:
    """Each event's length and then its bytes, both with a checksum."""
    records = [each.SerializeToString() for each in (Event(file_version="brain.Event:2"), *events)]
    parts = (part for record in records for part in (struct.pack("<Q", len(record)), record))
    return b"".join(part + _masked_checksum(part) for part in parts)


def _masked_checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
