"""Tells a file's format by its content."""

import re
from pathlib import Path
from types import ModuleType

from stepscope.common.errors import ForeignFileError, InputError
from stepscope.readers import (
    flight_recorder,
    kineto,
    meter_log,
    nsight,
    snapshot,
    watchdog_log,
    xplane,
)
from stepscope.readers.source import Source

# Each has `recognises(path, head)` and `read(path, progress)`.
TRACE_READERS: dict[str, ModuleType] = {"kineto": kineto, "nsight": nsight, "xplane": xplane}
METER_LOG = "meter_log"
SNAPSHOT = "snapshot"
# Each has `recognises(head)` and `read(path)`.
HANG_READERS: dict[str, ModuleType] = {"ring": flight_recorder, "watchdog": watchdog_log}
PICKLES = (SNAPSHOT, "ring")  # a ring may also be JSON

_NAMED_AS_TRACE = re.compile(r"\.json(\.(gz|zst|xz|bz2))?$", re.IGNORECASE)
# Formats that people take for ours, by the end of the name, and what to pass instead.
_INSTEAD = {
    (".pftrace", ".pftrace.gz", ".perfetto-trace"): (
        "a Perfetto trace that torch did not write; pass the profiler's own JSON or .xplane.pb"
    ),
    (".ncu-rep",): "an Nsight Compute report, which has no timeline; record with Nsight Systems",
    (".qdrep",): "an old Nsight Systems report; convert it with `nsys export -t sqlite`",
    (".prof", ".pstats"): "cProfile's sums, which have no timeline; record with torch.profiler",
    (".zip", ".tar", ".tar.gz", ".tgz"): "an archive; unpack it, and pass the folder",
}


def detect(path: Path) -> str:
    """METER_LOG, SNAPSHOT or a key of HANG_READERS or TRACE_READERS."""
    source = Source(path)
    head = source.head()
    for name, reader in {METER_LOG: meter_log, **HANG_READERS, SNAPSHOT: snapshot}.items():
        if reader.recognises(head):
            return name
    for name, reader in TRACE_READERS.items():
        if reader.recognises(path, head):
            return name
    cause = (
        "not a PyTorch trace, an XPlane, an Nsight report, a memory snapshot, a Flight Recorder "
        "dump or a meter log"
    )
    cause = next((why for ends, why in _INSTEAD.items() if path.name.lower().endswith(ends)), cause)
    if not head.strip():
        cause = source.damage or "the file is empty"
    elif head.lstrip()[:1] in b"[{":
        raise ForeignFileError(f"{path}: {cause}")
    # A file that is named as a trace is missed if it is skipped in silence.
    raise (InputError if _NAMED_AS_TRACE.search(path.name) else ForeignFileError)(
        f"{path}: {cause}"
    )
