"""Follows the file that takes the job's output while the screen is on."""

from __future__ import annotations

import codecs
import os

from steptop.wire.entries import Entry, Output

# A flood must swamp neither the recording nor the viewers, so only its newest part is kept.
BURST_BYTES = 256_000
BYTES_PER_S = 32_000
LAST_WORDS_BYTES = 32_000
MAX_FILE_BYTES = 4 * 2**20


class OutputFollower:
    def __init__(self, descriptor: int, max_file_bytes: int = MAX_FILE_BYTES) -> None:
        self._descriptor = descriptor
        self._max_file_bytes = max_file_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._position = 0
        self._allowance = BURST_BYTES
        self._read_us = 0

    def read(self, now_us: int, *, last: bool = False) -> list[Entry]:
        earned = (now_us - self._read_us) * BYTES_PER_S // 10**6 + LAST_WORDS_BYTES * last
        self._allowance, self._read_us = min(self._allowance + earned, BURST_BYTES), now_us
        size = os.fstat(self._descriptor).st_size
        if size < self._position:  # emptied by the keeper, or by the job's `echo > /dev/stdout`
            self._position = 0
        if size == self._position or not self._allowance:
            return []
        skipped = max(size - self._position - self._allowance, 0)
        start = self._position + skipped
        data = os.pread(self._descriptor, size - start, start)
        self._position = start + len(data)
        self._allowance -= len(data)
        if size > self._max_file_bytes:  # the job appends, so it goes on at the new end
            os.ftruncate(self._descriptor, 0)
            self._position = 0
        if skipped:
            self._decoder.reset()
        return [Output(self._decoder.decode(data, last), skipped)]
