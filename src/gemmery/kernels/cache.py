"""Compiled kernels: in memory, then on disk, then compiled.

An entry is named by a hash of its source and its compiler, and carries a checksum. It is written
under another name and then renamed, so processes need no locks, and any damage counts as a miss.
Entries lie in kernels/, each beside its source. Nothing here touches the cache's other files.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import threading
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class CacheInfo(NamedTuple):
    compiles: int
    disk_hits: int
    memory_hits: int


class Entry(NamedTuple):
    path: Path
    name: str
    compiler: str
    size: int
    ignored: str | None
    """Why this process would not load it."""


_OWN_FILE = r"[0-9a-f]{32}\.(bin|cu)|tmp\w+\.partial"
_COMPILED_BY = "// Compiled by "

_binaries: dict[str, bytes] = {}
_read_ahead: dict[str, bytes] = {}
_compiling: dict[str, threading.Lock] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_compiling.clear)
_counts: Counter[str] = Counter()
_counting = threading.Lock()
reuses = [0]
"""Repeated calls skip this module, and count their hits here."""
failed_writes: deque[OSError] = deque(maxlen=1)
"""The latest. A full or read-only disk only costs the next process a compile, so calls ignore it."""


def cache_info() -> CacheInfo:
    """How this process has come by its kernels so far."""
    return CacheInfo(_counts["compiles"], _counts["disk_hits"], _counts["memory_hits"] + reuses[0])


def cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.expanduser(os.environ.get("GEMMERY_CACHE_DIR") or os.path.join(home, "gemmery")))


def _key(source: str, compiler: str) -> str:
    return hashlib.sha256(f"{compiler}\0{source}".encode()).hexdigest()[:32]


def holds(source: str, compiler: str) -> bool:
    """What it reads is kept for `binary_of`."""
    key = _key(source, compiler)
    if key in _binaries:
        return True
    if (binary := _read(_kernels() / f"{key}.bin")[0]) is not None:
        _read_ahead[key] = binary
    return binary is not None


def binary_of(source: str, compiler: str, compile_source: Callable[[str], bytes]) -> bytes:
    """`compiler` names the compiler, its version, its options and the architecture."""
    key = _key(source, compiler)
    path, outcome = _kernels() / f"{key}.bin", "memory_hits"
    # A thread that wants what another is compiling waits for it.
    with _compiling.setdefault(key, threading.Lock()):
        binary = _binaries.get(key)
        if binary is None:
            binary, outcome = _read_ahead.pop(key, None) or _read(path)[0], "disk_hits"
        if binary is None:
            binary, outcome = compile_source(source), "compiles"
            try:
                write_atomically(path.with_suffix(".cu"), f"{source}\n{_COMPILED_BY}{compiler}\n".encode())
                write_atomically(path, _checksum(path, binary) + binary)
            except OSError as error:
                failed_writes.append(error)
        _binaries[key] = binary
    with _counting:
        _counts[outcome] += 1
    return binary


def entries() -> list[Entry]:
    found = []
    for path in _own_files(".bin"):
        binary, ignored = _read(path)
        text = _source(path).decode(errors="replace")
        name = re.search(r"^#define KERNEL_NAME (\w+)", text, re.MULTILINE)
        compiler = re.search(rf"^{_COMPILED_BY}(.*)", text, re.MULTILINE)
        names = name[1] if name else "unnamed", compiler[1] if compiler else "unknown"
        found.append(Entry(path, *names, len(binary or b""), ignored))
    return found


def clear() -> int:
    """Deletes the entries on disk, with what killed processes left half-written, and gives their number."""
    paths = _own_files()
    for path in paths:
        path.unlink(missing_ok=True)
    return sum(path.suffix == ".bin" for path in paths)


def export(directory: Path) -> int:
    """Copies the sound entries into another cache, which all may read and only its owner change."""
    binaries = {path: binary for path in _own_files(".bin") if (binary := _read(path)[0]) is not None}
    if not directory.exists():
        directory.mkdir(parents=True)
        directory.chmod(0o755)
    (kernels := directory / "kernels").mkdir(exist_ok=True)
    kernels.chmod(0o755)
    for path, binary in binaries.items():
        write_atomically(kernels / path.with_suffix(".cu").name, _source(path), 0o644)
        write_atomically(kernels / path.name, _checksum(path, binary) + binary, 0o644)
    return len(binaries)


def check_writable() -> None:
    """Raises OSError now, where `binary_of` would go on in silence."""
    import tempfile

    failed_writes.clear()
    _kernels().mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=_kernels()).close()


def _kernels() -> Path:
    return cache_directory() / "kernels"


def _own_files(suffix: str = "") -> list[Path]:
    """GEMMERY_CACHE_DIR may name a folder whose kernels/ also holds somebody's own files."""
    paths = sorted(_kernels().iterdir()) if _kernels().exists() else []
    return [path for path in paths if re.fullmatch(_OWN_FILE, path.name) and path.name.endswith(suffix)]


def _source(path: Path) -> bytes:
    try:
        return path.with_suffix(".cu").read_bytes()
    except OSError:
        return b""


def _checksum(path: Path, binary: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + binary).digest()


def _read(path: Path) -> tuple[bytes | None, str | None]:
    """The binary, or else why there is none."""
    try:
        with path.open("rb") as file:
            status, stored = os.fstat(file.fileno()), file.read()
    except OSError as error:
        return None, f"unreadable: {error.strerror}"
    if os.name == "posix" and (reason := _distrust(status)):
        return None, reason
    checksum, binary = stored[:32], stored[32:]
    return (binary, None) if checksum == _checksum(path, binary) else (None, "damaged")


def _distrust(status: os.stat_result) -> str | None:
    """An entry is code that this process will run, so it must not be another user's to change."""
    if status.st_uid not in (os.geteuid(), 0):
        return "owned by another user"
    if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid)):
        return "writable by other users"
    return None


def _is_private_group(gid: int) -> bool:
    """Where each user has a group of their own, the usual umask makes checkouts and copies group-writable."""
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
        # Containers often put arbitrary users in root's group.
        return 0 != gid == user.pw_gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
    return False


def write_atomically(path: Path, data: bytes, mode: int | None = None) -> None:
    import tempfile  # Its imports would slow every program's start.

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        if mode:
            os.chmod(temporary, mode)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
