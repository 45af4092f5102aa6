"""Makes a reader's trace fit for analysis: linked, checked, and mended where it can be."""

import re
from dataclasses import replace

from stepscope.common.errors import Notice
from stepscope.common.text import plural
from stepscope.trace import vocabulary
from stepscope.trace.checks import launches
from stepscope.trace.checks.times import absurd_host_events, absurd_work, align_clocks
from stepscope.trace.columns import in_categories, ints, named
from stepscope.trace.intervals import NEVER
from stepscope.trace.links import launch_times, link
from stepscope.trace.schema import RUNTIME_WORK, Trace


def checked(trace: Trace, communication: re.Pattern[str] | None = None) -> Trace:
    on_host = absurd_host_events(trace.host, trace.device)
    if on_host.any():
        trace = replace(trace, host=trace.host.filter(~on_host))
    trace = link(trace, communication)
    on_device = absurd_work(trace.host, trace.device, launch_times(trace, "start", NEVER))
    if count := int(on_host.sum() + on_device.sum()):
        message = (
            f"{plural(count, 'event')} reached absurdly far beyond all others, and went unused"
        )
        trace = _warned(
            replace(trace, device=trace.device.filter(~on_device)), "absurd_times", count, message
        )
    if trace.device.is_empty():
        return _without_device(trace)
    trace = replace(trace, device_lost=False)
    launched = ints(trace.device, "launch") >= 0
    # Some profiles have no launches by design; then the work has no ids, or there is no host.
    has_ids = trace.device["correlation"].is_not_null().to_numpy()
    expected = len(trace.host) and (has_ids & in_categories(trace.device, *RUNTIME_WORK)).any()
    if (count := int((~launched).sum())) and (launched.any() or expected):
        message = f"{plural(count, 'device event')} with no launch in the file: in no operator"
        trace = _warned(trace, "no_launch", count, message)
    return align_clocks(trace)


def _without_device(trace: Trace) -> Trace:
    count = int(launches.without_work(trace).sum())
    trace = replace(trace, device_lost=trace.device_lost or count > 0)
    if not trace.device_lost and (signs := named(trace.host, vocabulary.DEVICE_OPERATOR)).any():
        name = trace.host["name"].filter(signs)[0]
        remedy = "add ProfilerActivity.CUDA to the profiler's activities"
        if "mps" in name or "linear" in name:
            remedy = "on MPS, record with torch.mps.profiler and read that in Instruments"
        message = (
            f"the GPU's work is not in the trace, though {name} runs on one, so there is no "
            f"breakdown: {remedy}"
        )
        return _warned(replace(trace, device_lost=True), "device_events_lost", 1, message)
    is_explained = trace.cut_short or any(each.kind == "counters_only" for each in trace.notices)
    if not trace.device_lost or is_explained:
        return trace
    evidence = plural(count, "launch call") if count else "a job on a GPU"
    message = (
        f"the profiler lost the device events: {evidence} and no device work, "
        "so there is no breakdown. Check that the device's tracer, such as CUPTI, loads and that "
        "no other profiler holds it"
    )
    return _warned(trace, "device_events_lost", count, message)


def _warned(trace: Trace, kind: str, count: int, message: str) -> Trace:
    notice = Notice(kind, trace.identity.source, count, message)
    return replace(trace, notices=(*trace.notices, notice))
