"""Takes out of traces the step that a script never ran.

Hooks open the next step's range as soon as an optimizer has stepped. If the script ends there,
within the window, that range covers its shutdown and would be read as a step.
"""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from stepscope.common import markers
from stepscope.common.background import patiently
from stepscope.launch.nsight.export import recordings_folder

_NO_STEP = "stepscope.after_last_step"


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
