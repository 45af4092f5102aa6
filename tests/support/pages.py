"""Makes HTML reports, and reads them without a browser."""

import base64
import html
import itertools
import json
import re
import zlib

from support.written import write_meter_log

import stepscope
from stepscope.analysis.documents.report import FlopOptions, as_plain, full_report
from stepscope.render.html import report_page

MS = 1_000_000


def write_page(source, target, **options):
    """Returns the run and its report."""
    run = stepscope.load(source)
    report = full_report(run._loaded, FlopOptions(**options))
    target.write_text(report_page(run._loaded, report), encoding="utf-8")
    return run, as_plain(report)


def chart_data(page, kind):
    pattern = rf'data-chart="{kind}"[^>]*>\s*<script type="application/json">(.*?)</script>'
    return [json.loads(text) for text in re.findall(pattern, page, re.DOTALL)]


def timeline_data(page, run="after"):
    """A timeline, and the texts that its numbers stand for."""
    [packed] = re.findall(r'id="packed"[^>]*>(.*?)</script>', page)
    data = json.loads(zlib.decompress(base64.b64decode(packed)))
    return data["timelines"][run], data["texts"]


def totals_ms(band, span):
    """Each part's time in one rank's step."""
    cuts = list(itertools.accumulate(band["advance"]))
    inside = [span["start"] <= cut < span["end"] for cut in cuts]
    sums = {part: sum(itertools.compress(ns, inside)) for part, ns in band["parts"].items()}
    return {part: ns / MS for part, ns in sums.items() if ns}


def conclusions(page):
    """By section."""
    pattern = r'<section id="([\w-]+)"[^>]*>\s*<h2.*?</h2>\s*<p class="conclusion">(.*?)</p>'
    return {section: html.unescape(text) for section, text in re.findall(pattern, page)}


def write_meter_logs(folder, ranks, steps, input_ms):
    """A step has 2,048 tokens, and takes 100 ms and the longest `input_ms(rank, step)`."""
    waits = [[round(input_ms(rank, step) * MS) for step in range(steps)] for rank in range(ranks)]
    times = [100 * MS + max(step) for step in zip(*waits, strict=True)]
    device = {"name": "NVIDIA H200", "memory_bytes": 141 * 10**9}
    device |= {"dtype": "bf16", "peak_flops": 1e15}
    for rank in range(ranks):
        columns = {
            "first": 0,
            "start_ns": [1_700_000_000 * 10**9 + step * 200 * MS for step in range(steps)],
            "time_ns": times,
            "body_ns": [time - wait for time, wait in zip(times, waits[rank], strict=True)],
            "input_ns": waits[rank],
            "gc_ns": [0] * steps,
            "peak_memory_bytes": [60 * 10**9] * steps,
            "model_flops": [4e13] * steps,
            "amounts": {"tokens": [2048] * steps},
        }
        write_meter_log(folder, columns, rank, ranks, "secret-node", device)
    return folder


def opened_by(page, finding):
    """The names of the event that a finding's link selects, and of all above it."""
    links = re.findall(r'href="#(timeline|later)" data-go="{&#34;finding&#34;:(\d+)}"', page)
    if not (section := next((name for name, index in links if int(index) == finding), None)):
        return []
    timeline, texts = timeline_data(page, "after" if section == "timeline" else section)
    evidence = timeline["findings"][finding]["evidence"]
    [view] = [view for view in timeline["views"] if view["key"] == evidence["view"]]
    tracks = (timeline["tracks"][span["track"]] for span in view["spans"])
    [events] = [track["events"] for track in tracks if track["rank"] == evidence["rank"]]
    names, at = [], evidence["event"]
    while at is not None:
        names.append(texts[events["name"][at]])
        at = at - events["above"][at] if "above" in events and events["above"][at] else None
    return names
