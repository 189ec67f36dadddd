"""A model's folder, on the disk or on the Hub, and which files it may read."""

import os
import posixpath
from pathlib import Path

from engine.errors import ModelError
from engine.files.mapped import MappedFile


class FileSystem:
    """The local one. Paths are absolute, with forward slashes."""

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def list(self, folder: str) -> list[str]:
        return os.listdir(folder) if os.path.isdir(folder) else []

    def fetch(self, path: str) -> Path:
        """Where a file is on the disk."""
        return Path(path)

    def address(self, path: str) -> str:
        """What a user calls a file."""
        return path


class Folder:
    """The data files beside the model whose file is `model`, each opened once."""

    def __init__(
        self, path: str | Path | None, model: str = "", file_system: FileSystem | None = None
    ) -> None:
        self._path = None if path is None else Path(path).as_posix()
        self._model, self._file_system = model, file_system or FileSystem()
        self.files: dict[str, MappedFile] = {}

    def open(self, location: str) -> MappedFile:
        if location not in self.files:
            if self._path is None:
                raise ModelError(f"its data is in {location!r}, so load the model by its path")
            check_location(location)
            file = self._file_system.fetch(posixpath.normpath(f"{self._path}/{location}"))
            home = file.parents[len(Path(location).parts) - 1]
            if not os.path.isfile(file):
                raise ModelError(f"its data file {location!r} is missing from {home}")
            self.files[location] = MappedFile(follow_links(file, home, self._model), str(file))
        return self.files[location]


def check_location(location: str) -> None:
    if not Path(location).parts or Path(location).anchor or ".." in Path(location).parts:
        raise ModelError(f"its data file {location!r} is outside the model's folder")


def follow_links(path: Path, folder: Path, model: str = "") -> Path:
    """The file that `path` leads to, if a model in `folder` may read it.

    It may read that folder, what lies beside its own file if that is a link too, and the blobs of
    the Hub's cache if it is in one: CACHE/models--NAME/snapshots/COMMIT has links to
    CACHE/models--NAME/blobs, which may have links to CACHE/blobs.
    """
    real, home, own = (Path(os.path.realpath(each)) for each in (path, folder, folder / model))
    roots = [home]
    for above in home.parents:
        if above.name == "snapshots" and above.parent.name.startswith("models--"):
            roots += [above.parent / "blobs", above.parent.parent / "blobs"]
    if any(map(real.is_relative_to, roots)) or (own.is_file() and real.parent == own.parent):
        return real
    raise ModelError(f"{path} is a link that leads out of the model's folder; copy the file in")
