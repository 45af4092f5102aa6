"""Text from traces and from the command line: made safe to show, or parsed."""

import re
from math import inf

from stepscope.common.errors import UsageError

_LAST_STEP = 2**62
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot drive a terminal."""
    return text if text.isprintable() else _UNPRINTABLE.sub(lambda c: ascii(c[0])[1:-1], text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_ms(ms: float) -> str:
    """A duration with about three significant digits, in the unit that suits it."""
    for unit, size in (("s", 1000), ("ms", 1), ("µs", 0.001)):
        value = ms / size
        if abs(value) >= 1 or (unit == "µs" and ms):
            return f"{value:,.{1 if abs(value) >= 10 else 2}f} {unit}"
    return "0 ms"


def format_seconds(seconds: float) -> str:
    """Formats a duration as `format_ms` does, but in minutes or hours where those suit."""
    if seconds < 120:
        return format_ms(seconds * 1000)
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def amount(value: float, unit: str = "") -> str:
    """Formats with a decimal prefix: 1.25 GB, 312 TFLOP/s."""
    for prefix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= size * 0.9995:
            return f"{value / size:.3g} {prefix}{unit}"
    return f"{value:.3g} {unit}".rstrip()


def format_rate(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 100 else 2}f}"


def format_bytes(size: float) -> str:
    return amount(size, "B")


def format_ranks(ranks: list[int], most: int = 4) -> str:
    """`[0, 1, 2, 5]` as "0-2, 5", cut off after `most` runs."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:most]]
    return ", ".join(shown + (["…"] if len(runs) > most else []))


def format_steps(steps: range) -> str:
    return f"{steps.start}:{'' if steps.stop == _LAST_STEP else steps.stop}"


def parse_range(text: str, option: str) -> range:
    """Parses a window as `parse_steps` does, but either end may be left out."""
    found = re.fullmatch(r"(\d{0,18}):(\d{0,18})", text.strip())
    if not found or not (steps := range(int(found[1] or 0), int(found[2] or _LAST_STEP))):
        raise UsageError(f"{option} takes A:B with A < B, such as 0:300 or 300:, not {text!r}")
    return steps


def parse_steps(text: str) -> range:
    """The half-open window "A:B"."""
    found = re.fullmatch(r"(\d+):(\d+)", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise UsageError(f"--steps takes A:B with A < B, such as 10:13, not {text!r}")
    return range(int(found[1]), int(found[2]))


def parse_ranks(text: str) -> list[int]:
    """A list such as "0,2,8-15", where a dash includes both ends."""
    ranks: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part.strip())
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise UsageError(f"--ranks takes a list such as 0,2,8-15, not {text!r}")
        ranks.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(ranks)


def compile_pattern(pattern: str, option: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UsageError(f"{option}: {pattern!r} is no regular expression: {error}") from None


def format_range(low_ms: float, high_ms: float) -> str:
    """Returns a range such as "24 to 31 ms". More digits would claim too much."""
    unit, scale = ("s", 1e3) if high_ms >= 10_000 else ("ms", 1) if high_ms >= 1 else ("µs", 1e-3)
    digits = 0 if high_ms >= 10 * scale else 1
    low, high = (f"{ms / scale:,.{digits}f}" for ms in (low_ms, high_ms))
    if low == high or not float(low.replace(",", "")):
        return f"{'about' if low == high else 'up to'} {high} {unit}"
    return f"{low} to {high} {unit}"


def require_positive(option: str, value: float | None) -> None:
    if value is not None and not 0 < value < inf:
        raise UsageError(f"{option} must be a positive number, not {value}")
