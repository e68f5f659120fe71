"""Compiled kernels: in memory, then on disk, then compiled.

An entry is named by a hash of its source and its compiler, and carries a checksum. It is written
under another name and then renamed, so there are no locks, and any damage counts as a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class CacheInfo(NamedTuple):
    compiles: int
    disk_hits: int
    memory_hits: int


_binaries: dict[str, bytes] = {}
_counts: Counter[str] = Counter()
_counting = threading.Lock()
reuses = [0]
"""Repeated calls skip this module, and count their hits here."""


def cache_info() -> CacheInfo:
    """How this process has come by its kernels so far."""
    return CacheInfo(_counts["compiles"], _counts["disk_hits"], _counts["memory_hits"] + reuses[0])


def cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.expanduser(os.environ.get("GEMMERY_CACHE_DIR") or os.path.join(home, "gemmery")))


def binary_of(source: str, compiler: str, compile_source: Callable[[str], bytes]) -> bytes:
    """`compiler` names the compiler, its version, its options and the architecture."""
    key = hashlib.sha256(f"{compiler}\0{source}".encode()).hexdigest()[:32]
    path, outcome = cache_directory() / "kernels" / f"{key}.bin", "memory_hits"
    binary = _binaries.get(key)
    if binary is None:
        binary, outcome = _read(path), "disk_hits"
    if binary is None:
        binary, outcome = compile_source(source), "compiles"
        with contextlib.suppress(OSError):  # A full or read-only disk only costs the next process a compile.
            _write(path.with_suffix(".cu"), source.encode())
            _write(path, _checksum(path, binary) + binary)
    _binaries[key] = binary
    with _counting:
        _counts[outcome] += 1
    return binary


def _checksum(path: Path, binary: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + binary).digest()


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            status, stored = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    # An entry is code that this process will run, so it must not be another user's to change.
    trusted = os.name != "posix" or (status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022)
    checksum, binary = stored[:32], stored[32:]
    return binary if trusted and checksum == _checksum(path, binary) else None


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
