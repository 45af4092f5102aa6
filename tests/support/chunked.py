"""Reads small PyTorch traces as large ones are read: in chunks, by templates."""

from contextlib import contextmanager
from unittest.mock import patch

import stepscope
from stepscope.readers import kineto
from stepscope.readers.kineto import chunks, matching


@contextmanager
def in_chunks(size, fewest=1):
    """Gives a list of how many events each chunk had that was read by templates."""
    sizes, take = [], chunks.Chunks.take_events

    def noted(self):
        if events := take(self):
            sizes.append(events.size)
        return events

    with (
        patch.object(chunks, "CHUNK_BYTES", size),
        patch.object(matching, "FEWEST_EVENTS", fewest),
        patch.object(chunks.Chunks, "take_events", noted),
    ):
        yield sizes


def read_both_ways(path, size):
    """Checks that templates give what the decoder does, and returns how many events they read."""
    with patch.object(chunks.Matcher, "match", lambda self, text: None):
        decoded = _outcome(path)
    for fewest in (3, 1):  # with rare events decoded one by one, and with a template for each
        with in_chunks(size, fewest) as sizes:
            _assert_same(_outcome(path), decoded)
    return sum(sizes)


def _assert_same(matched, decoded):
    if isinstance(decoded, str):
        assert matched == decoded
        return
    for ours, theirs in zip(matched, decoded, strict=True):
        for field in ("identity", "notices", "cut_short"):
            assert getattr(ours, field) == getattr(theirs, field)
        for table in ("host", "device", "waits", "memory"):
            assert getattr(ours, table).equals(getattr(theirs, table)), table


def _outcome(path):
    try:
        return kineto.read(path)
    except stepscope.InputError as error:
        return str(error)
