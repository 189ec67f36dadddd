"""Writes a file so that it is whole or absent."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from devices.system.files import copy_permissions, replace
from devices.system.partial_files import create_partial, remove_abandoned
from engine.errors import ModelError

_PARTIAL = re.compile(r"\..{1,64}\.[0-9a-f]{12}\.partial", re.DOTALL)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place and mode of `path`, once all of it is on the disk."""
    path = Path(os.path.realpath(os.path.expanduser(path)))
    if path.exists() and not path.is_file():
        raise ModelError(f"cannot write {path}: it is not a regular file")
    remove_abandoned(path.parent, _PARTIAL)
    partial = _passing_name(path)
    try:
        old = path.stat() if path.exists() else None
        with create_partial(partial, 0o600 if old else 0o666) as file:
            try:
                if old:
                    copy_permissions(old, file.fileno())
                yield file
                file.flush()
                os.fsync(file.fileno())
                replace(partial, path, _passing_name(path))
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from error


def _passing_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:64]}.{os.urandom(6).hex()}.partial")
