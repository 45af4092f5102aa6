"""Nsight Systems: a SQLite export, or a report that nsys can turn into one."""

from pathlib import Path

from stepscope.readers.source import Progress
from stepscope.trace.schema import Trace

SQLITE_MAGIC = b"SQLite format 3\0"
REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
SUFFIXES = (".sqlite", ".nsys-rep", ".qdstrm")


def recognises(path: Path, head: bytes) -> bool:
    """Any SQLite file passes: only its tables can tell whose it is."""
    if head.startswith((SQLITE_MAGIC, REPORT_MAGIC)):
        return True
    is_json = head.lstrip().startswith((b"{", b"["))
    return not is_json and path.name.removesuffix(".gz").endswith(SUFFIXES)


def read(path: Path, progress: Progress | None = None) -> list[Trace]:
    """A trace for each device of each process, or for each process if no device did any work."""
    from stepscope.readers.nsight.files import open_export
    from stepscope.readers.nsight.ranks import read_ranks

    with open_export(path) as export:
        traces = read_ranks(export)
    if progress:
        progress(path.stat().st_size)
    return traces
