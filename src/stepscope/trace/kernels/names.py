"""Kernels' names for people: demangled, short, and distinct from each other."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import filterfalse

import polars as pl
import pycxxfilt

_BRACKETS = re.compile(r"<[^<>]*>")
_PLAIN_KERNEL = re.compile(r"void ([\w:]+)[<(]")
_FUNCTOR = re.compile(r"\b\w*(?:Functor\w*|_kernel_(?:cuda|impl)|_kernel|Ops?)\b|cutlass_\w+")
_WRAPPER = re.compile(r"gpu_kernel|elementwise_kernel|^(Binary|[AB]?Unary)Functor$|^ReduceOp$")
# These only launch their first template argument.
_LAUNCHER = re.compile(r"(device_kernel|[kK]ernel2?|kentry)$")
_FIRST_TYPE = re.compile(r"(?:\w+::)*+(?!enable_sm|std\b|int\b)\b([A-Za-z_]\w*+)(?!::)")
_WORD = re.compile(r"\w+\b(?!::)")
_PART = re.compile(r"[^\W_]+")
_LONGEST_MANGLED = 20_000  # characters
_LONGEST_SHORT = 60
_MOST_WORDS = 3
_MOST_KEPT = 1 << 17  # names


@lru_cache(maxsize=_MOST_KEPT)
def demangled(name: str) -> str:
    if not name.startswith("_Z") or len(name) > _LONGEST_MANGLED:
        return name
    try:
        return pycxxfilt.demangle(name.removesuffix(".kd")) or name
    except ValueError:
        return name


def function_name(kernel: str) -> str:
    """A C++ signature without its return type, template arguments and parameters."""
    name = demangled(kernel).replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    if plain := _PLAIN_KERNEL.match(name):
        return plain[1]
    for _ in range(64):
        name, count = _BRACKETS.subn("", name)
        if not count:
            break
    return name.partition("(")[0].strip().rpartition(" ")[2]


@lru_cache(maxsize=_MOST_KEPT)
def short_name(kernel: str) -> str:
    """The function, and the functor or kernel type that tells a generic one apart."""
    name = demangled(kernel).removesuffix(".kd")
    if not (name.endswith((")", ">")) and ("::" in name or re.match(r"void |\w+[(<]", name))):
        return name
    function = function_name(name).rpartition("::")[2]
    if not function:
        return name
    arguments = name.partition(f"{function}<")[2]
    if _LAUNCHER.match(function) and (launched := _FIRST_TYPE.search(arguments)):
        return launched[1] if launched[1].startswith("cutlass") else f"{function}<{launched[1]}>"
    functors = (found[0] for found in _FUNCTOR.finditer(arguments))
    functor = next(filterfalse(_WRAPPER.search, functors), None)
    return f"{function}<{functor}>" if functor else function


def all_demangled(kernels: pl.Series) -> pl.Series:
    is_mangled = kernels.cast(pl.String).str.starts_with("_Z").any()
    return of_each(demangled, kernels) if is_mangled else kernels


def of_each(change: Callable[[str], str], kernels: pl.Series) -> pl.Series:
    return pl.Series(list(map(change, kernels.to_list())), dtype=pl.String)


def distinct_names(kernels: Iterable[str]) -> dict[str, str]:
    """Short names. Those that would be alike get the template arguments in which they differ."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for kernel in sorted(set(kernels)):
        groups[_clipped(short_name(kernel))].append(kernel)
    return {k: name for short, own in groups.items() for k, name in _told_apart(short, tuple(own))}


def alike(kernels: pl.Series, among: pl.Series) -> pl.Series:
    """The kernels, and at least all others with the same short names, found by the first word."""
    words = (re.split(r"\W", _clipped(short_name(name)))[0] for name in kernels)
    return pl.concat([kernels, among.filter(all_demangled(among).str.contains("|".join(words)))])


@lru_cache(maxsize=_MOST_KEPT)
def _told_apart(short: str, kernels: tuple[str, ...]) -> list[tuple[str, str]]:
    if len(kernels) == 1:
        return [(kernels[0], short)]
    word = _PART if short.endswith("…") else _WORD
    texts = {kernel: demangled(kernel).removeprefix("void ") for kernel in kernels}
    # A type tells more than a number does.
    words = {k: sorted(word.findall(text), key=_is_number) for k, text in texts.items()}
    names, taken = [], Counter[str]()
    for kernel, telling in _telling_words(words, _MOST_WORDS).items():
        name = f"{short} [{', '.join(telling)}]" if telling else short
        taken[name] += 1
        names.append((kernel, name if taken[name] == 1 else f"{name} #{taken[name]}"))
    return names


def _clipped(name: str) -> str:
    """Libraries spell out dozens of tuning parameters."""
    return name if len(name) <= _LONGEST_SHORT else f"{name[: _LONGEST_SHORT - 1]}…"


def _is_number(word: str) -> bool:
    return word[0].isdigit()


def _telling_words(words: dict[str, list[str]], most: int) -> dict[str, list[str]]:
    """Splits the names at the first word in which they differ, and each part likewise."""
    places = enumerate(zip(*words.values(), strict=False))
    place = next((index for index, column in places if len(set(column)) > 1), None)
    if place is None or not most:
        return {name: [] for name in words}
    parts: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    for name, own in words.items():
        parts[own[place]][name] = own[place + 1 :]
    return {
        name: [word, *rest]
        for word, part in parts.items()
        for name, rest in _telling_words(part, most - 1).items()
    }
