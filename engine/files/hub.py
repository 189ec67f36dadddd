"""Fetches models named hf://owner/repo/file.onnx, with their external data."""

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from urllib.parse import quote, unquote

from engine.errors import ModelError
from engine.files.mapped import Folder, HeldFile, check_location

SCHEME = "hf://"
#: As in huggingface_hub, only the revisions refs/pr/N and refs/convert/X may have a bare "/".
_ADDRESS = re.compile(
    r"hf://(?:models/(?=[^/@]+/[^/@]+))?([^/@]+/[^/@]+)"
    r"(?:@(refs/pr/\d+|refs/convert/[^/]+|[^/]+))?(?:/(.*))?"
)


@dataclass(frozen=True)
class Repository:
    """A model's repository on the Hugging Face Hub."""

    name: str
    revision: str | None

    @classmethod
    def parse(cls, address: str) -> tuple["Repository", str]:
        """Also gives the path within it, which may be empty."""
        if (match := _ADDRESS.fullmatch(address)) is None:
            raise ModelError(f"{address} names no repository; write hf://owner/repo[@revision]")
        return cls(match[1], match[2] and unquote(match[2])), (match[3] or "").rstrip("/")

    def address(self, path: str) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{SCHEME}{self.name}{revision}/{path}"

    def names(self) -> list[str]:
        """The paths of its files; out of the Hub's reach, of those that were downloaded."""
        hub, revision = _client(), self.revision or "main"
        try:
            return list(hub.list_repo_files(self.name, revision=revision))
        except Exception as error:
            try:
                root = Path(
                    hub.snapshot_download(
                        self.name, revision=revision, local_files_only=True, allow_patterns=[]
                    )
                )
            except Exception:
                raise self._failure("the list of files", error) from error
        return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]

    def download(self, path: str) -> Path:
        hub = _client()
        try:
            return Path(hub.hf_hub_download(self.name, path, revision=self.revision))
        except Exception as error:  # Its errors share no base: they come from its HTTP client too.
            raise self._failure(path, error) from error

    def _failure(self, what: str, error: Exception) -> ModelError:
        cause = " ".join(str(error).split())[:300]
        return ModelError(f"cannot fetch {what} from {self.name}: {cause}")


class HubFolder(Folder):
    """The folder of a model on the Hugging Face Hub. A file is downloaded when it is opened."""

    def __init__(self, address: str) -> None:
        if (match := _ADDRESS.fullmatch(address)) is None or not match[3]:
            raise ModelError(f"{address} names no file; write hf://owner/repo[@revision]/file.onnx")
        repository, self._name = Repository.parse(address)
        self.model = repository.download(self._name)
        # The cache keeps a file as snapshots/COMMIT/NAME; its data must be of the same commit.
        commit = self.model.parents[self._name.count("/")].name
        self._repository = replace(repository, revision=commit)
        super().__init__(self.model.parent, self.model.name)

    def open(self, location: str) -> HeldFile:
        check_location(location)
        if not (self.model.parent / location).is_file():
            path = posixpath.join(posixpath.dirname(self._name), Path(location).as_posix())
            self._repository.download(path)
        return super().open(location)


def _client() -> ModuleType:
    try:
        import huggingface_hub
    except ImportError:
        raise ModelError("hf:// needs an extra: pip install 'tensor-engine[hub]'") from None
    return huggingface_hub
