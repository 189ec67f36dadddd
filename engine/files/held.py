"""A model's files, held so that they can be read later even if they are deleted or replaced."""

import hashlib
import os
import stat
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from devices.cache import DiskCache
from devices.kernel.dtypes import Array
from devices.system.files import changed_ns, open_to_read, read_at
from devices.system.mappings import map_file
from engine.errors import MissingFileError, ModelError

PathLike: TypeAlias = str | os.PathLike[str]

#: A file up to this size is kept in memory, and a larger one by its descriptor.
_SMALL_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 18
#: A whole file is hashed while other Python runs, and each chunk waits for the GIL twice.
_WHOLE_FILE_CHUNK_BYTES = 8 << 20
#: A file that changed more recently than this could change again within one tick of its clock.
_SETTLED_NS = 3 * 10**9


class HeldFile:
    """The contents of a path as they were when it was opened, of a nameless file, or bytes."""

    def __init__(self, origin: Path | BinaryIO | bytes, label: str | None = None) -> None:
        self.label = label or ("the model" if isinstance(origin, bytes) else str(origin))
        self._data: bytes | None = None
        self._digest: str | None = None
        self._path: Path | None = None
        self._mapped: weakref.ref[Array] | None = None
        if isinstance(origin, bytes):
            self._data, self.size = origin, len(origin)
            return
        try:
            if isinstance(origin, Path):
                self._path = _absolute(origin)
                with open_to_read(self._path) as file:
                    self._hold(file)
            else:
                origin.seek(0)
                self._hold(origin)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            kind = MissingFileError if isinstance(error, FileNotFoundError) else ModelError
            raise kind(f"cannot read {self.label}: {cause}") from None

    def _hold(self, file: BinaryIO) -> None:
        self._status = os.fstat(file.fileno())
        if stat.S_ISREG(self._status.st_mode) and self._status.st_size > _SMALL_BYTES:
            self._descriptor, self.size = os.dup(file.fileno()), self._status.st_size
            weakref.finalize(self, os.close, self._descriptor)
            self._changed = changed_ns(self._descriptor)
        elif stat.S_ISCHR(self._status.st_mode):
            raise ValueError("it is a device")
        else:
            self._data = file.read()
            self.size = len(self._data)

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes."""
        if self._data is not None:
            return self._data[offset : offset + length]
        return read_at(self._descriptor, length, offset)

    def array(self) -> Array:
        """All its bytes, read-only. A file stays mapped for as long as any view of them lives."""
        if self._data is not None:
            return np.frombuffer(self._data, np.uint8)
        self._check_unchanged()
        if (mapped := self._mapped() if self._mapped else None) is None:
            self._mapped = weakref.ref(mapped := map_file(self._descriptor, self.size))
        return mapped

    def hash(self, offset: int, length: int) -> str:
        """The SHA-256 of a range. It is streamed, since mapped pages would count as resident."""
        digest, end = hashlib.sha256(), offset + length
        chunk = _WHOLE_FILE_CHUNK_BYTES if length == self.size else _CHUNK_BYTES
        for start in range(offset, end, chunk):
            digest.update(self.read(start, min(chunk, end - start)))
        return digest.hexdigest()

    def digest(self, cache: DiskCache) -> str:
        """The SHA-256 of it all, which `cache` remembers for as long as the file is not touched."""
        if self._digest is None:
            self._digest = (
                self._remembered(cache) if self._data is None else self.hash(0, self.size)
            )
        return self._digest

    def _check_unchanged(self) -> None:
        """Refuses a file that was written over in place with other contents."""
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            differs = self._digest is not None and self.hash(0, self.size) != self._digest
            if differs or now.st_size != self.size:
                raise ModelError(f"{self.label} has changed since it was loaded; load it again")
            self._status, self._changed = now, changed_ns(self._descriptor)

    def _remembered(self, cache: DiskCache) -> str:
        stamp = *_stamp(self._status), self._changed
        key = f"file digest {self._path} {stamp}"
        if known := cache.get(key):
            return known.decode()
        age = time.time_ns() - max(self._status.st_mtime_ns, self._changed)
        digest = self.hash(0, self.size)
        now = *_stamp(os.fstat(self._descriptor)), changed_ns(self._descriptor)
        if age > _SETTLED_NS and now == stamp:
            cache.put(key, digest.encode())
        return digest

    def plain(self) -> tuple[bytes | str, str, str | None]:
        """For a pickle. A large file goes as its path, unless it has been deleted or replaced."""
        if self._data is not None:
            return self._data, self.label, None
        self._check_unchanged()
        with suppress(OSError):
            if self._path and os.path.samestat(self._path.stat(), self._status):
                return str(self._path), self.label, self._digest or self.hash(0, self.size)
        return self.array().tobytes(), self.label, None

    @staticmethod
    def from_plain(origin: bytes | PathLike, label: str, digest: str | None) -> "HeldFile":
        if isinstance(origin, bytes):
            return HeldFile(origin, label)
        file = HeldFile(Path(origin), label)
        file._digest = file.hash(0, file.size)
        if file._digest != digest:
            raise ModelError(f"{label} has changed since the model was pickled")
        return file

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldFile.from_plain, self.plain()


class Folder:
    """The external data files beside a model, each opened once."""

    def __init__(self, path: Path | None) -> None:
        self._path = path and _absolute(path)
        self.files: dict[str, HeldFile] = {}

    def open(self, location: str) -> HeldFile:
        if location not in self.files:
            if self._path is None:
                raise ModelError(f"its data is in {location!r}, so load the model by its path")
            check_location(location)
            if not os.path.isfile(self._path / location):
                raise ModelError(f"its data file {location!r} is missing from {self._path}")
            self.files[location] = HeldFile(self._path / location)
        return self.files[location]


def check_location(location: str) -> None:
    # Links are not resolved: hub caches keep every file of a model as a link to elsewhere.
    if not location or Path(location).anchor or ".." in Path(location).parts:
        raise ModelError(f"its data file {location!r} is outside the model's folder")


def _absolute(path: Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
