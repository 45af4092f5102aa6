"""Keeps what was read from a file, so that the next command need not parse it again.

An item is a ZIP file, whose checksums expose any damage. It holds the tables as Arrow, and an
outline of the records round them. Whatever goes wrong here is a miss, never an error.
"""

import dataclasses
import hashlib
import importlib
import io
import os
import pickle
import re
import tempfile
import time
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
import platformdirs
import polars as pl

import stepscope

LIMIT_BYTES = 4 << 30
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.[\w-]+\.(zip|\w+\.partial)")
_Members = dict[str, pl.DataFrame | np.ndarray | np.generic | bytes]  # of an archive
_OUTLINE = "outline"
# Beside the records: msgspec's call with keywords and its absent value, and a regular expression.
_HARMLESS = re.compile(r"msgspec\.\w+:(_?rebuild|UNSET)|re:_compile")
_unpruned_bytes = LIMIT_BYTES  # written since this process last looked at the folder's size


class State(NamedTuple):
    """What tells one content of a file from another."""

    size: int
    written_ns: int
    changed_ns: int
    inode: int


def cache_folder() -> Path | None:
    setting = os.environ.get("STEPSCOPE_CACHE") or platformdirs.user_cache_dir("stepscope")
    return None if setting.lower() == "off" else Path(setting).expanduser().absolute() / "tables"


def state_of(path: Path) -> State | None:
    """The time of the last change cannot be set back, as that of the last write can."""
    with suppress(OSError):
        status = path.stat()
        return State(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return None


class Entry:
    """The items of a file in one state, with one set of options. With no folder it is empty."""

    def __init__(
        self, folder: Path | None, source: Path, state: State | None, options: tuple[object, ...]
    ) -> None:
        self._source, self._state = source, state
        # Where times are in whole seconds, as on Lustre, a file that is new can change unseen.
        is_new = state and not state.changed_ns % 10**9 and time.time_ns() - state.changed_ns < 3e9
        self._folder = folder if state and not is_new else None
        self._key = _digest((source, state, options, folder and _release()))

    def get(self, name: str) -> Any:
        """None for a miss."""
        if self._folder is None:
            return None
        path = self._folder / f"{self._key}.{name}.zip"
        # Damaged bytes can make the decoders raise anything.
        with suppress(Exception), zipfile.ZipFile(path) as archive:
            value = _Unpickler(archive).load()
            with suppress(OSError):
                path.touch()  # the items that were used longest ago go first
            return value
        return None

    def put(self, name: str, value: object) -> None:
        with self.putting(name, value):
            pass

    @contextmanager
    def putting(self, name: str, value: object) -> Iterator[None]:
        """Writes the value's tables on another core while the block runs."""
        if self._folder is None:
            yield
            return
        members = _Pickler.members_of(value)  # here, since the block may add to what it holds
        with ThreadPoolExecutor(1) as writer:
            written = writer.submit(self._store, self._folder, name, members)
            yield
            written.result()

    def _store(self, folder: Path, name: str, members: _Members) -> None:
        global _unpruned_bytes
        if state_of(self._source) != self._state:
            return
        stem = f"{self._key}.{name}."
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(".partial", stem, folder)  # the user's alone
            try:
                with os.fdopen(handle, "wb") as file:
                    _write(members, file)
                    _unpruned_bytes += file.tell()
                Path(partial).replace(folder / f"{stem}zip")
            finally:
                Path(partial).unlink(missing_ok=True)
            if _unpruned_bytes > LIMIT_BYTES // 32:
                _unpruned_bytes = 0
                _prune(folder)


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


@cache
def _release() -> str:
    """Any other code may read a file differently, even under the same version number."""
    digest = hashlib.sha256(f"{stepscope.__version__} {pl.__version__}".encode())
    for folder, _, names in sorted(os.walk(Path(stepscope.__file__).parent)):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (twice as fast)
                digest.update(file.read())
    return digest.hexdigest()


def _prune(folder: Path) -> None:
    items = []
    for item in os.scandir(folder):
        with suppress(OSError):  # another process may be pruning too
            if _OWN_FILE.fullmatch(item.name):
                items.append((item.stat().st_mtime_ns, item.stat().st_size, item.path))
    room = LIMIT_BYTES
    for _, size, path in sorted(items, reverse=True):
        if (room := room - size) < 0:
            Path(path).unlink(missing_ok=True)


def _write(members: _Members, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, member in members.items():
            content = io.BytesIO()
            if isinstance(member, bytes):
                content.write(member)
            elif isinstance(member, pl.DataFrame):
                member.write_ipc(content, compression="lz4")
            else:
                np.save(content, member, allow_pickle=False)
            archive.writestr(name, content.getbuffer())


class _Pickler(pickle.Pickler):
    _members: _Members

    @classmethod
    def members_of(cls, value: object) -> _Members:
        """The value's tables and arrays, and an outline that holds their names."""
        pickler = cls(outline := io.BytesIO())
        pickler._members = {}
        pickler.dump(value)
        return pickler._members | {_OUTLINE: outline.getvalue()}

    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, pl.DataFrame):
            name, value = f"{len(self._members)}.arrow", value.clone()  # writing locks a frame
        elif isinstance(value, np.ndarray | np.generic):
            name = f"{len(self._members)}.npy"
        else:
            return None
        self._members[name] = value
        return name


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        super().__init__(io.BytesIO(archive.read(_OUTLINE)))
        self._archive = archive

    def persistent_load(self, name: str) -> object:
        content = self._archive.read(name)
        return pl.read_ipc(content) if name.endswith(".arrow") else np.load(io.BytesIO(content))[()]

    def find_class(self, module: str, name: str) -> Any:
        """Only the reading side's own records, so that an outline can run no code."""
        if _HARMLESS.fullmatch(f"{module}:{name}"):
            return super().find_class(module, name)
        if module.startswith(("stepscope.analysis.", "stepscope.trace.", "stepscope.common.")):
            found = getattr(importlib.import_module(module), name)
            if isinstance(found, type) and (
                dataclasses.is_dataclass(found) or issubclass(found, tuple | msgspec.Struct)
            ):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no record of stepscope's")
