import codecs

import msgspec
import pytest

from stepscope.common.records.watchdog_log import Frame, Progress, Watching
from stepscope.readers import formats, watchdog_log

OPENING = [Progress(1, 7, at_ns=2), Watching(0, 1, "node", 99, 1, 300, at_ns=1)]
CRASH = b"""Fatal Python error: Segmentation fault

Current thread 0x01 (most recent call first):
  File "train.py", line 4 in forward
"""


@pytest.mark.parametrize(("mark", "newline"), [(b"", b"\r\n"), (codecs.BOM_UTF8, b"\n")])
def test_a_log_that_was_saved_on_windows(tmp_path, mark, newline):
    text = msgspec.json.Encoder().encode_lines(OPENING) + CRASH
    (path := tmp_path / "rank_0.log").write_bytes(mark + text.replace(b"\n", newline))

    log = watchdog_log.read(path)

    assert formats.detect(path) == "watchdog"
    assert (log.step, log.uncaught.frames) == (7, (Frame("train.py", 4, "forward"),))
