"""Runs a script on trial: what it writes to files is thrown away, and it has no network.

docs/tune.md says what the guard covers and what it does not.
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

REFUSED = 125  # the exit status if the guard cannot be set up, and so nothing was run


def guarded(
    command: list[str],
    *,
    writable: Iterable[Path],
    edited: Path | None = None,
    online: bool = False,
) -> list[str]:
    """The command that runs `command` under the guard, and then ends as it did.

    Only what is written in the folders `writable`, which must exist, lasts. The files in the folder
    `edited` stand in for those with the same path in the working directory. SIGTERM, SIGINT or the
    end of the caller kills all that the command started. The command should be `stepscope run`, or
    have its environment, since its hooks keep a script from switching a tracker on again. If it is
    `online`, those switches are all that keeps it from its servers.
    """
    settings = {
        "writable": [str(path.resolve()) for path in writable],
        "edited": edited and str(edited.resolve()),
        "online": online,
    }
    return [sys.executable, "-P", "-m", __name__, json.dumps(settings), *command]
