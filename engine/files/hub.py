"""The Hugging Face Hub as a file system, for addresses such as hf://owner/repo/file.onnx."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from urllib.parse import quote, unquote

from engine.errors import ModelError
from engine.files.folder import FileSystem

SCHEME = "hf://"
#: As in huggingface_hub, only the revisions refs/pr/N and refs/convert/X may have a bare "/".
_ADDRESS = re.compile(
    r"hf://(?:models/(?=[^/@]+/[^/@]+))?([^/@]+/[^/@]+)"
    r"(?:@(refs/pr/\d+|refs/convert/[^/]+|[^/]+))?(?:/(.*))?"
)


def locate(origin: str | os.PathLike[str]) -> tuple[FileSystem, str]:
    """The file system of a path or an address, and the path within it."""
    if not (name := os.fsdecode(origin)).startswith(SCHEME):
        return FileSystem(), Path(os.path.expanduser(name)).absolute().as_posix()
    if (match := _ADDRESS.fullmatch(name)) is None:
        raise ModelError(f"{name} names no repository; write hf://owner/repo[@revision]")
    return Repository(match[1], match[2] and unquote(match[2])), (match[3] or "").rstrip("/")


@dataclass
class Repository(FileSystem):
    """A file is downloaded when it is fetched, and all come from the commit of the first."""

    name: str
    revision: str | None
    #: The folder CACHE/models--NAME/snapshots/COMMIT.
    _snapshot: Path | None = None

    def is_file(self, path: str) -> bool:
        return path in self.paths

    def is_folder(self, path: str) -> bool:
        """By its name alone, so that loading a file needs no list of them."""
        return "." not in posixpath.basename(path)

    def list(self, folder: str) -> list[str]:
        return [name for at, name in map(posixpath.split, self.paths) if at == folder.rstrip("/")]

    def address(self, path: str) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{SCHEME}{self.name}{revision}/{path}"

    def fetch(self, path: str) -> Path:
        if self._snapshot and (self._snapshot / path).is_file():
            return self._snapshot / path
        hub, revision = _client(), self._snapshot.name if self._snapshot else self.revision
        try:
            file = Path(hub.hf_hub_download(self.name, path, revision=revision))
        except Exception as error:  # Its errors share no base: they come from its HTTP client too.
            raise self._failure(path, error) from error
        self._snapshot = file.parents[path.count("/")]
        return file

    @cached_property
    def paths(self) -> Sequence[str]:
        """Those of its files; out of the Hub's reach, of the ones that were downloaded."""
        hub, revision = _client(), self.revision or "main"
        try:
            return list(hub.list_repo_files(self.name, revision=revision))
        except Exception as error:
            offline = {"revision": revision, "local_files_only": True, "allow_patterns": []}
            try:
                root = Path(hub.snapshot_download(self.name, **offline))
            except Exception:
                raise self._failure("the list of files", error) from error
        return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]

    def _failure(self, what: str, error: Exception) -> ModelError:
        cause = " ".join(str(error).split())[:300]
        return ModelError(f"cannot fetch {what} from {self.name}: {cause}")


def _client() -> ModuleType:
    try:
        import huggingface_hub
    except ImportError:
        raise ModelError("hf:// needs an extra: pip install 'tensor-engine[hub]'") from None
    return huggingface_hub
