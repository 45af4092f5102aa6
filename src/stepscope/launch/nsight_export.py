"""Turns a recording of nsys into SQLite that holds only real steps, and no environment."""

import json
import re
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from stepscope.common import markers
from stepscope.common.background import patiently
from stepscope.common.errors import InputError
from stepscope.common.secrets import mask, mask_command

_RANK_VARIABLES = "RANK|LOCAL_RANK|WORLD_SIZE|SLURM_PROCID|SLURM_NTASKS"
_STRING_COLUMN = re.compile(r"^\s*(\w+)\s.*REFERENCES StringIds", re.MULTILINE)

_NO_STEP = "stepscope.after_last_step"


def recordings_folder(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-nsys-rep")


def make_recordings_folder(folder: Path) -> Path:
    recordings = recordings_folder(folder)
    recordings.mkdir(mode=0o700, exist_ok=True)
    return recordings


def export_path(recording: Path, folder: Path) -> Path:
    return folder / f"{recording.name.partition('.')[0]}.sqlite"  # nsys may add ".1" to the stem


def export(recording: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        whole = Path(scratch, "export.sqlite")
        command = ["nsys", "export", "--type=sqlite", f"--output={whole}", str(recording)]
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode or not whole.exists():
            cause = " ".join((done.stdout + done.stderr).split())[-300:]
            raise InputError(f"{recording}: nsys cannot export it: {cause}")
        remove_environment(whole)
        partial = folder / f".{recording.stem}.partial"
        shutil.copyfile(whole, partial)
        partial.rename(export_path(recording, folder))


def remove_environment(path: Path) -> None:
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.text_factory = lambda raw: raw.decode(errors="replace")
        for table in ("ProcessStreams", "ANALYSIS_FILE"):  # copies of logs and other files
            database.execute(f"DROP TABLE IF EXISTS {table}")
        tables = dict(database.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'"))
        if "META_DATA_CAPTURE" in tables:
            _keep_only_rank_variables(database)
            _mask_command(database)
        if "TARGET_INFO_SYSTEM_ENV" in tables:
            database.execute("DELETE FROM TARGET_INFO_SYSTEM_ENV WHERE name LIKE '%Environment%'")
        if "StringIds" in tables:
            _drop_unused_assignments(database, tables)
        database.execute("VACUUM")  # deleted rows stay in the file until then


def _keep_only_rank_variables(database: sqlite3.Connection) -> None:
    query = "SELECT rowid, value FROM META_DATA_CAPTURE WHERE name LIKE '%ENVIRONMENT%'"
    private = [
        (row,)
        for row, value in database.execute(query)
        if not re.fullmatch(rf'({_RANK_VARIABLES})="?\d+"?', value or "")
    ]
    database.executemany("DELETE FROM META_DATA_CAPTURE WHERE rowid = ?", private)


def _mask_command(database: sqlite3.Connection) -> None:
    """The command line is stored word by word, and also whole."""
    query = "SELECT rowid, name, value FROM META_DATA_CAPTURE WHERE typeof(value) = 'text'"
    rows = database.execute(query).fetchall()
    words = {row: value for row, name, value in rows if "ARGUMENT" in name}
    command = list(words.values())
    masked = {row: mask(value, command) for row, _, value in rows}
    masked |= zip(words, mask_command(command), strict=True)
    update = "UPDATE META_DATA_CAPTURE SET value = ? WHERE rowid = ?"
    database.executemany(update, ((value, row) for row, value in masked.items()))


def _drop_unused_assignments(database: sqlite3.Connection, tables: dict[str, str]) -> None:
    """Environments lie among the names of kernels and ranges, but no event refers to them."""
    conditions = ["instr(value, '=')"] + [
        f'id NOT IN (SELECT "{column}" FROM "{table}" WHERE "{column}" IS NOT NULL)'
        for table, definition in tables.items()
        for column in _STRING_COLUMN.findall(definition)
    ]
    database.execute(f"DELETE FROM StringIds WHERE {' AND '.join(conditions)}")


def note_unfinished(folder: Path, rank: int, step: int, is_only_step: bool) -> None:
    """Notes a step that the script never ran, for a file that nsys has yet to write.

    Hooks open the next step's range as soon as an optimizer has stepped. If the script ends there,
    within the window, that range covers its shutdown and would be read as a step.
    """
    path, text = folder / f".unfinished_rank_{rank}", json.dumps([rank, step, is_only_step])
    with suppress(OSError):
        patiently(lambda: path.write_text(text))


def mend_traces(folder: Path) -> None:
    """Takes the unfinished steps out of the exports. The meter does that for other profilers."""
    for path in list(folder.glob(".unfinished_rank_*")):
        if not (text := path.read_text()):  # the disk was full
            continue
        rank, step, is_only_step = json.loads(text)
        for trace in list(folder.glob(f"*_rank_{rank}_*.sqlite")):
            if is_only_step:
                trace.unlink()
            else:
                _relabel(trace, f"{markers.STEP}{step}")
        if is_only_step:  # or it would be exported again
            for recording in list(recordings_folder(folder).glob(f"*_rank_{rank}_*.nsys-rep")):
                recording.unlink()
        path.unlink()


def _relabel(trace: Path, name: str) -> None:
    with closing(sqlite3.connect(trace)) as database, database:
        # The nvtx package registers its strings, so the name is only here.
        database.execute("UPDATE StringIds SET value = ? WHERE value = ?", (_NO_STEP, name))
