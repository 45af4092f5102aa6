"""Has the kernel keep the writes of this process and its children from the machine's files.

In a mount namespace of its own, every file system is made read-only, and overlays are laid on top.
So where an overlay cannot be had, a write fails; it never reaches the real file. Where there can be
no such namespace, as in a container, Landlock refuses the writes.
"""

import ctypes
import os
import re
import shutil
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_KERNELS = (Path("/dev"), Path("/proc"), Path("/sys"))
_SOCKETS = Path("/run")  # which cannot be reached through an overlay
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_NO_AUTOMOUNT = 442, -100, 0x800
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PR_SET_NO_NEW_PRIVS = 38
_WRITING = 0b1_1111_1111_0010  # to write to a file, and to make or remove any kind of file
_SINCE = {2: 1 << 13, 3: 1 << 14}  # by version: to move between folders, and to truncate
_libc = ctypes.CDLL(None, use_errno=True)


def enter_overlay(
    scratch: Path, in_memory: Path, writable: list[Path], edited: Path | None
) -> None:
    """Writes go to `scratch`, or `in_memory` for shared memory, except in `writable` folders."""
    here, is_privileged = Path.cwd(), _unshare()
    _mount("none", Path("/"), flags=_MS_REC | _MS_PRIVATE)  # so that no mount is seen outside
    mounts = _mount_points()
    # Without privilege, nothing can be copied below a folder of another user's: start at our own.
    folders = [*_folders_without_mounts(Path("/"), mounts), SHARED_MEMORY]
    if not is_privileged and here not in folders and not _has_mounts(here, mounts):
        folders.append(here)
    for folder in (scratch, in_memory, *writable):  # as mounts of their own, these stay writable
        _mount(str(folder), folder, flags=_MS_BIND | _MS_REC)
    real = {folder: _handle(folder) for folder in (*folders, scratch, in_memory, *writable)}
    for point in mounts - set(writable):
        if point == SHARED_MEMORY or not any(map(point.is_relative_to, _KERNELS)):
            _make_read_only(point)
    for number, folder in enumerate(folders):
        layer = real[in_memory if folder == SHARED_MEMORY else scratch] / str(number)
        try:
            _lay_over(folder, real[folder], layer, is_privileged)
        except OSError:
            if folder in (here, SHARED_MEMORY) or (is_privileged and here.is_relative_to(folder)):
                raise
    for folder in (scratch, *writable):
        _mount(str(real[folder]), folder, flags=_MS_BIND)
    os.chdir(here)  # the old working directory lies under the overlay
    for file in edited.rglob("*") if edited else ():
        if edited and file.is_file():
            _stand_in(file, here / file.relative_to(edited))


def _unshare() -> bool:
    """Returns whether this user may mount without a user namespace."""
    if _libc.unshare(_CLONE_NEWNS) == 0:
        return True
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS), "a user namespace")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


def _mount_points() -> set[Path]:
    escaped = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    names = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), each) for each in escaped)
    return {Path(os.fsdecode(name)) for name in names}


def _has_mounts(folder: Path, mounts: set[Path]) -> bool:
    return any(folder in point.parents for point in mounts)


def _folders_without_mounts(folder: Path, mounts: set[Path]) -> Iterator[Path]:
    """An overlay would hide the mounts below it, so it goes on the largest folders with none."""
    if not _has_mounts(folder, mounts):
        yield folder
        return
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False) and Path(entry) not in (*_KERNELS, _SOCKETS):
                yield from _folders_without_mounts(Path(entry), mounts)


def _handle(folder: Path) -> Path:
    """A name for the folder that later mounts do not hide, and that needs no escaping."""
    with suppress(OSError):
        return Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")
    return folder


def _make_read_only(point: Path) -> None:
    attributes = struct.pack("4Q", 1, 0, 0, 0)  # set MOUNT_ATTR_RDONLY
    size = ctypes.c_size_t(len(attributes))
    where = (_AT_FDCWD, bytes(point), _AT_NO_AUTOMOUNT)
    if _libc.syscall(_SYS_MOUNT_SETATTR, *where, attributes, size) and os.path.ismount(point):
        _check(-1, f"making {point} read-only")  # one that is out of our reach needs no guard


def _lay_over(folder: Path, lower: Path, layer: Path, is_privileged: bool) -> None:
    (layer / "work").mkdir(parents=True)
    (layer / "upper").mkdir()
    shutil.copymode(lower, layer / "upper")
    options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work,"
    options += "redirect_dir=on" if is_privileged else "userxattr"
    _mount("overlay", folder, kind=b"overlay", options=options.encode())


def _stand_in(file: Path, original: Path) -> None:
    if original.exists():  # its folder may have no overlay
        _mount(str(file), original, flags=_MS_BIND)
    else:
        original.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, original)


def _mount(
    source: str, target: Path, *, kind: bytes = b"", flags: int = 0, options: bytes | None = None
) -> None:
    result = _libc.mount(os.fsencode(source), bytes(target), kind, ctypes.c_ulong(flags), options)
    _check(result, f"mounting on {target}")


def enter_landlock(writable: list[Path]) -> None:
    version = _check(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1))
    rights = _WRITING + sum(right for since, right in _SINCE.items() if version >= since)
    rules = _check(_libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), ctypes.c_size_t(8), 0))
    for folder in writable:
        rule = struct.pack("=Qi", rights, os.open(folder, os.O_PATH))
        _check(_libc.syscall(_ADD_RULE, rules, 1, rule, 0))
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _check(_libc.syscall(_RESTRICT_SELF, rules, 0))


def _check(result: int, what: str = "Landlock") -> int:
    if result < 0:
        raise OSError(f"{what}: {os.strerror(ctypes.get_errno())}")
    return result
