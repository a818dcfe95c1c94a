"""Writing a run's metrics as TensorBoard events.

`tensorboardX.SummaryWriter` is not used. It writes from a thread, in which a write error is lost and then blocks
training on the full queue, and which would compete with a real-time control loop. Its `flush` also waits for the disk.
"""

import importlib
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

EVENTS_FILE_PATTERN = "events.out.tfevents.{}.feeler"
_INDEX_COLUMNS = ("step", "phase", "iteration", "seconds")


def preload_tensorboard() -> None:
    """Import tensorboardX now. That is slow, so this module otherwise imports it on first use."""
    importlib.import_module("tensorboardX")


class TensorBoardLogger:
    """Writes a new event file in `directory`. TensorBoard discards the events of older files from `first_step` on."""

    def __init__(self, directory: Path, first_step: int) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog

        self._file = (directory / EVENTS_FILE_PATTERN.format(time.time_ns())).open("wb")
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write_row(self, row: Mapping[str, Any]) -> None:
        """Write each metric in `row`, a row of the metrics log, as the scalar `PHASE/NAME`."""
        names = (name for name in row if name not in _INDEX_COLUMNS)
        values = [{"tag": f"{row['phase']}/{name}", "simple_value": row[name]} for name in names]
        self._write_event(step=row["step"], summary={"value": values})

    def close(self) -> None:
        """Close the event file."""
        self._file.close()

    def _write_event(self, **fields: object) -> None:
        """Append a TFRecord: the event's length and then the event, each followed by its checksum."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        event = Event(wall_time=time.time(), **fields).SerializeToString()
        for part in (struct.pack("<Q", len(event)), event):
            self._file.write(part + struct.pack("<I", masked_crc32c(part)))
        self._file.flush()
