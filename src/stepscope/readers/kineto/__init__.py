"""PyTorch profiler traces: the Chrome trace JSON of torch's writers, and its .pftrace twin."""

import re
from pathlib import Path

from stepscope.readers.source import Progress, Source
from stepscope.trace.schema import Trace

_OPENING = re.compile(rb'\s*(?:\{\s*"|\[\s*\{\s*")')
# Of all Perfetto traces, torch's begin by setting two clocks to the first packet's own time.
_TORCHS_FIRST_PACKET = re.compile(
    rb"\n.{1,4}@([\x80-\xff]{0,9}[\0-\x7f])P\x012.{1,4}\n.{1,4}\x08\x06\x10\1\n.{1,4}\x08\x01\x10\1",
    re.S,
)


def recognises(path: Path, head: bytes) -> bool:
    if opening := _OPENING.match(head):
        return b"[" not in opening[0] or b'"ph"' in head
    return bool(_TORCHS_FIRST_PACKET.match(head))


def read(path: Path, progress: Progress | None = None) -> list[Trace]:
    from stepscope.readers.kineto import stream
    from stepscope.readers.kineto.traces import traces_of

    if not _TORCHS_FIRST_PACKET.match(Source(path).head()):
        return traces_of(str(path), stream.parse(Source(path, progress)))
    from stepscope.readers.kineto import packets  # protobuf is slow to import

    return traces_of(str(path), packets.parse(Source(path, progress)))
