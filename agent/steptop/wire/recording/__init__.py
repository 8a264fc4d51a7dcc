"""The recording: a header, then frames that are only ever appended. See docs/recordings.md."""

from steptop.wire.recording.reader import Reader, RecordingError
from steptop.wire.recording.writer import Writer

__all__ = ["Reader", "RecordingError", "Writer"]
