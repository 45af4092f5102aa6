"""Opens a file as an export, read-only. Whatever must be written goes to a temporary folder."""

import re
import shlex
import shutil
import sqlite3
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from stepscope.common.errors import ForeignFileError, InputError
from stepscope.readers.nsight import REPORT_MAGIC, SQLITE_MAGIC
from stepscope.readers.nsight.export import NsightDatabase
from stepscope.readers.source import Source, is_packed

_OLDEST_SCHEMA = (3, 16)
_OWN_TABLES = ("StringIds", "META_DATA_EXPORT", "EXPORT_META_DATA", "NVTX_EVENTS", "CUPTI_ACTIVITY")
_AGAIN = "copy it again, or export it again from its .nsys-rep"


@contextmanager
def open_export(path: Path) -> Iterator[NsightDatabase]:
    head = Source(path).head()
    _check_start(path, head)
    with ExitStack() as stack:

        def scratch(name: str) -> Path:
            return Path(stack.enter_context(TemporaryDirectory(prefix="stepscope-"))) / name

        is_report = head.startswith(REPORT_MAGIC)
        file = path
        # nsys goes by the name, and neither it nor SQLite reads a compressed file.
        if is_packed(path) or (is_report and path.suffix != ".nsys-rep"):
            file = _copy_unpacked(path, scratch("copy.nsys-rep" if is_report else "copy.sqlite"))
        if is_report:
            file = _convert(path, file, scratch("export.sqlite"))
        try:
            # Immutable, so that SQLite takes no lock and writes no journal beside the file.
            address = f"{file.resolve().as_uri()}?mode=ro&immutable=1"
            export = NsightDatabase(path, address, stack)
            _check_schema(export)
            if _is_cut(head, file):
                raise InputError(f"{path}: is cut short; {_AGAIN}")
            yield export
        # SQLite's message may quote damaged bytes, which Python then fails to decode.
        except (sqlite3.DatabaseError, UnicodeDecodeError):
            is_ours = is_report or any(table.encode() in head for table in _OWN_TABLES)
            kind = InputError if is_ours or ".sqlite" in path.suffixes else ForeignFileError
            raise kind(f"{path}: is cut short or damaged; {_AGAIN}") from None


def _check_start(path: Path, head: bytes) -> None:
    if head.startswith((SQLITE_MAGIC, REPORT_MAGIC)):
        return
    if path.suffix == ".qdstrm":
        raise InputError(
            f"{path}: is a recording that nsys did not finish; convert it to a .nsys-rep with "
            "the QdstrmImporter of the same Nsight Systems version"
        )
    if not head:
        raise InputError(f"{path}: is empty; nsys was stopped, or the disk was full, as it wrote")
    raise InputError(f"{path}: is damaged, or neither an Nsight report nor its export; {_AGAIN}")


def _is_cut(head: bytes, file: Path) -> bool:
    """Whether the file is shorter than its SQLite header says."""
    if not head.startswith(SQLITE_MAGIC):
        return False
    page_bytes, pages = int.from_bytes(head[16:18]), int.from_bytes(head[28:32])
    return file.stat().st_size < max(100, pages * (1 << 16 if page_bytes == 1 else page_bytes))


def _copy_unpacked(path: Path, target: Path) -> Path:
    source = Source(path)
    try:
        with target.open("wb") as file:
            file.writelines(source)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be unpacked into {target.parent}: {error.strerror}; set TMPDIR"
        ) from None
    if source.damage:
        raise InputError(f"{path}: {source.damage}; copy it again")
    return target


def _convert(path: Path, report: Path, target: Path) -> Path:
    nsys = shutil.which("nsys")
    if nsys is None:
        by_hand = ["nsys", "export", "-t", "sqlite", "-o", path.with_suffix(".sqlite"), path]
        raise InputError(
            f"{path}: reading it needs nsys, which is not on PATH; where it is installed, "
            f"run `{shlex.join(map(str, by_hand))}` and pass the result"
        )
    command = [nsys, "export", "-t", "sqlite", "-o", str(target), str(report.absolute())]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode or not target.exists():
        said = " ".join(done.stderr.decode(errors="replace").split())[:200]
        raise InputError(
            f"{path}: nsys could not export it, so it is cut short, damaged, or from a newer "
            f"Nsight Systems than {nsys}" + (f' (nsys said: "{said}")' if said else "")
        )
    return target


def _check_schema(export: NsightDatabase) -> None:
    if not any(table.startswith(_OWN_TABLES) for table in export.tables):
        raise ForeignFileError(
            f"{export.path}: is a SQLite file, but no Nsight Systems export. In place of rocprof's "
            "or msprof's database, pass the JSON of the PyTorch profiler"
        )
    for table in ("META_DATA_EXPORT", "EXPORT_META_DATA"):  # its name now, and in old exports
        for text in export.read(table, "name = 'EXPORT_SCHEMA_VERSION'", value="value")["value"]:
            found = re.match(r"(\d{1,9})\.(\d{1,9})", text or "")
            if found and (int(found[1]), int(found[2])) < _OLDEST_SCHEMA:
                raise InputError(
                    f"{export.path}: has export schema {found[0]}, and 3.16 or newer is needed; "
                    "export its .nsys-rep again with Nsight Systems 2024.6 or newer"
                )
