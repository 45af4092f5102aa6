"""Reads small PyTorch traces as large ones are read: in chunks, by templates."""

from contextlib import contextmanager
from unittest.mock import patch

import stepscope
from stepscope.readers import kineto
from stepscope.readers.kineto.text import chunks


@contextmanager
def in_chunks(size):
    """Gives a list of how many events each chunk had that was read by templates."""
    sizes, take = [], chunks.Chunks.take_events

    def noted(self):
        if events := take(self):
            sizes.append(events.size)
        return events

    with (
        patch.object(chunks, "CHUNK_BYTES", size),
        patch.object(chunks.Chunks, "take_events", noted),
    ):
        yield sizes


def read_both_ways(path, size):
    """Checks that templates give what the decoder does, and returns how many events they read."""
    with in_chunks(size) as sizes:
        matched = _outcome(path)
    with patch.object(chunks.Matcher, "match", lambda self, text: None):
        decoded = _outcome(path)
    if isinstance(decoded, str):
        assert matched == decoded
        return sum(sizes)
    for ours, theirs in zip(matched, decoded, strict=True):
        for field in ("identity", "notices", "cut_short"):
            assert getattr(ours, field) == getattr(theirs, field)
        for table in ("host", "device", "waits", "memory"):
            assert getattr(ours, table).equals(getattr(theirs, table)), table
    return sum(sizes)


def _outcome(path):
    try:
        return kineto.read(path)
    except stepscope.InputError as error:
        return str(error)
