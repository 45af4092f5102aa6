"""Rewrites one value of the almost-JSON that profilers write as valid JSON."""

import json
import re
from functools import lru_cache
from typing import NamedTuple

MAX_DEPTH = 500

_TOKEN = re.compile(
    rb'[\s,:]*(?:(?P<open>[\[{])|(?P<close>[\]}])|(?P<text>")|(?P<bare>[^\s,\]}]+))'
)
_NO_VALUE = re.compile(rb"\s*:\s*(?=[,}])")
_NUMBER = re.compile(rb"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|true|false")
_VALID_TEXT = rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_BAD_ESCAPE = re.compile(r'(?:[^\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+\\')
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)

# Names may hold bare quotes, so only what follows a quote tells whether it closes the string.
_NEXT_KEY = rb',\s*"[^"\n]{0,200}"\s*:'
_AFTER_CLOSE = rb'\s*(?:[\]}]\s*(?:[\]},]|\Z)|,\s*[{\[\]}"\d-]|\Z)'
_AFTER_KEY = rb"\s*:"
_AFTER_MEMBER = rb"\s*(?:%s|,?\s*\}%s)" % (_NEXT_KEY, _AFTER_CLOSE)
_AFTER_ITEM = rb'\s*(?:,\s*["\[{\dtfn-]|,?\s*\]%s)' % _AFTER_CLOSE
_AFTER_ROOT = rb"\s*(?:%s|,?\s*\}|\Z)" % _NEXT_KEY
# In an event, a name such as `f({"a": "b", "c": 1})` runs on to one of the event's own keys.
_AFTER_NAME = rb'\s*(?:,\s*"(?:ph|cat|pid|tid|ts|dur|args|id|s|bp)"\s*:|,?\s*\}\s*(?:,\s*[{\]]|\]))'
_CLOSERS = {
    place: (re.compile(_VALID_TEXT + b'"(?=%s)' % after), re.compile(b'"(?=%s)' % after))
    for place, after in {
        "key": _AFTER_KEY,
        "member": _AFTER_MEMBER,
        "item": _AFTER_ITEM,
        "root": _AFTER_ROOT,
        "name": _AFTER_NAME,
    }.items()
}
_KEY_OF_NAME = b'"name"'
# A member's value that is missing, or a string that is not plain. It never runs past its event.
_PLAIN_TEXT = rb'(?:[^"\\\x00-\x1f\x80-\xff]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_ODD_TEXT = rb'\s*+"(?!%s"\s*[,}])(?P<%%s>(?:[^}"]++|"|\}(?!\s*,\s*\{))*?)"(?=%%s)' % _PLAIN_TEXT
_FAULT = re.compile(
    rb'":(?<=\w":)(?:\s*+(?:-?(?i:nan|inf|infinity))?(?=\s*[,}])|(?<="name":)%s|(?<!"name":)%s)'
    % (_ODD_TEXT % (b"name", _AFTER_NAME), _ODD_TEXT % (b"member", _AFTER_MEMBER))
)


class UnfinishedError(Exception):
    """The text ends inside the value."""


class Splice(NamedTuple):
    start: int
    end: int
    value: bytes  # that takes the place of what is between


def repair_common_faults(events: bytes) -> tuple[bytes, list[Splice]]:
    """One quick pass over a list of events, since a writer repeats its faults."""
    pieces, edits, done = [], [], 0
    for fault in _FAULT.finditer(events):
        start, value = fault.start() + len(b'":'), b"null"
        if body := fault.lastgroup:
            start, value = fault.start(body) - 1, valid_string(fault[body]) or b""
        if value:
            pieces += [events[done:start], value]
            edits.append(Splice(start, done := fault.end(), value))
    return b"".join([*pieces, events[done:]]), edits


@lru_cache(maxsize=1024)
def valid_string(body: bytes) -> bytes | None:
    """With its quotes; None if it is valid already."""
    try:
        json.loads(f'"{body.decode()}"')
    except ValueError:
        return _quoted(body)
    return None


def repair_value(text: bytes, position: int) -> tuple[bytes, int]:
    """The value that starts at `position` as valid JSON, and the position after it.

    A member whose value is missing, null or no JSON (NaN) is left out.
    """
    # For each open container: its bracket, and its finished items (keys and values in turn).
    stack: list[tuple[bytes, list[bytes]]] = []
    while True:
        token = _TOKEN.match(text, position)
        if token is None:
            raise UnfinishedError
        position = token.end()
        if token["open"]:
            if len(stack) >= MAX_DEPTH:
                raise RecursionError
            stack.append((token["open"], []))
            continue
        if token["close"]:
            value = _join(*stack.pop()) if stack else b"null"
        elif token["text"]:
            value, position = _string(text, position, _place(stack))
        else:
            value = token["bare"] if _NUMBER.fullmatch(token["bare"]) else b"null"
        if not stack:
            return value, position
        is_key = _place(stack) == "key"
        if is_key and not token["text"]:
            continue  # the rest of a bare value of several words
        stack[-1][1].append(value)
        if is_key and (gap := _NO_VALUE.match(text, position)):
            stack[-1][1].append(b"null")
            position = gap.end()


def _place(stack: list[tuple[bytes, list[bytes]]]) -> str:
    if not stack:
        return "root"
    bracket, items = stack[-1]
    if bracket == b"[":
        return "item"
    if len(items) % 2 == 0:
        return "key"
    return "name" if len(stack) == 1 and items[-1] == _KEY_OF_NAME else "member"


def _join(bracket: bytes, items: list[bytes]) -> bytes:
    if bracket == b"[":
        return b"[%s]" % b",".join(items)
    members = zip(items[::2], items[1::2], strict=False)
    return b"{%s}" % b",".join(key + b":" + value for key, value in members if value != b"null")


def _string(text: bytes, start: int, place: str) -> tuple[bytes, int]:
    well_formed, any_quote = _CLOSERS[place]
    closer = well_formed.match(text, start) or any_quote.search(text, start)
    if closer is None:
        raise UnfinishedError
    return _quoted(text[start : closer.end() - 1]), closer.end()


def _quoted(text: bytes) -> bytes:
    body = text.decode(errors="replace")
    if not _BAD_ESCAPE.match(body):  # else its backslashes are bare, as in a Windows path
        quoted = _ESCAPE_OR_QUOTE.sub(lambda found: '\\"' if found[0] == '"' else found[0], body)
        body = json.loads(f'"{quoted}"', strict=False)
    return json.dumps(body, ensure_ascii=False).encode(errors="replace")
