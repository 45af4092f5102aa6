"""XPlane, the profile of XLA: JAX, torch_xla and TensorFlow on TPU, GPU and CPU."""

import re
from pathlib import Path

from stepscope.readers.source import Progress
from stepscope.trace.schema import Trace

SUFFIXES = (".xplane.pb", ".xplane.riegeli", ".xspace.pb")
# The format has no magic. It starts with a plane: a length, perhaps an id, and a known name.
_FIRST_PLANE = re.compile(
    rb"\x0a[\x80-\xff]{0,12}[\x00-\x7f](?:\x08[\x80-\xff]{0,27}[\x00-\x7f])?"
    rb"\x12[\x01-\x7f](?:/host:|/device:|/custom:|Task Environment|Host CPUs)"
)


def recognises(path: Path, head: bytes) -> bool:
    if _FIRST_PLANE.match(head):
        return True
    is_json = head.lstrip(b" \r\n")[:1] in (b"{", b"[") and b"\x12" not in head[:16]
    return not is_json and path.name.removesuffix(".gz").endswith(SUFFIXES)


def read(path: Path, progress: Progress | None = None) -> list[Trace]:
    """A trace for each device that did any work, or one for the process if none did."""
    from stepscope.readers.xplane.ranks import read_ranks

    return read_ranks(path, progress)
