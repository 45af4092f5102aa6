"""A meter's background work, besides writing the log."""

from collections.abc import Callable
from functools import partial

from stepscope.common.records import capture_requests
from stepscope.common.records.meter_log import BEAT_EVERY_S, EventLine
from stepscope.live import ranks
from stepscope.live.capture.controller import CaptureController
from stepscope.live.capture.on_demand import RequestReader, SlowdownWatch
from stepscope.live.log.attempt import AttemptLog
from stepscope.live.log.loaders import WorkerWatch
from stepscope.live.meter.aggregator import Aggregator
from stepscope.live.meter.options import Options
from stepscope.live.torch_private import compiler

_compiles_logged_until_ns = 0  # by any meter of this process


def start(
    options: Options,
    log: AttemptLog,
    aggregator: Aggregator,
    captures: CaptureController,
    step_at: Callable[[int], int | None],
) -> None:
    """Call at the first step, when the rank is known."""
    if not log.folders:
        return
    log.before_write.append(partial(_log_compiles, log, step_at))
    workers = WorkerWatch(log)
    log.every(BEAT_EVERY_S / 2, workers.look)
    log.every(BEAT_EVERY_S, workers.read_memory)
    log.at_close.append(workers.write)
    look_every_s = capture_requests.look_every_s(log.world_size)
    for folder in log.folders:
        log.every(look_every_s, RequestReader(folder, captures).look)
    if log.rank == 0 and options.capture_slowdowns:
        slowdowns = SlowdownWatch(log, options.profile_ranks)
        aggregator.listeners.append(slowdowns.add)
        log.every(BEAT_EVERY_S, slowdowns.check)
        log.at_close.append(slowdowns.close)


def log_groups(log: AttemptLog) -> bool:
    """Call on the training thread after a step, when the model is built. Says if it looked."""
    if not (log.folders and ranks.has_process_group() and (log.world_size or 1) > 1):
        return False
    from stepscope.live.layout import find_groups

    try:
        log.record(find_groups())
    except Exception as error:  # noqa: BLE001 (the objects are the job's, and may be half built)
        log.warn("layout_failed", f"the layout was not found, so state it by --layout: {error!r}")
    return True


def _log_compiles(log: AttemptLog, step_at: Callable[[int], int | None]) -> None:
    global _compiles_logged_until_ns
    for start_ns, end_ns, details in compiler.compilations_after(_compiles_logged_until_ns):
        if end_ns > _compiles_logged_until_ns:  # unless another thread has just logged it
            _compiles_logged_until_ns = end_ns
            time_ns = max(0, end_ns - start_ns)
            log.add(EventLine(log.id, details.event, start_ns, details, time_ns, step_at(end_ns)))
