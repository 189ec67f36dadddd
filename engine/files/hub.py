"""Fetches models named hf://owner/repo/file.onnx, with their external data."""

import posixpath
import re
from pathlib import Path

from engine.errors import ModelError
from engine.files.held import Folder, HeldFile, check_location

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


class HubFolder(Folder):
    """The folder of a model on the Hugging Face Hub. A file is downloaded when it is opened."""

    def __init__(self, address: str) -> None:
        match = _ADDRESS.fullmatch(address)
        if match is None:
            raise ModelError(f"{address} names no file; write hf://owner/repo[@revision]/file.onnx")
        self._repo, self._revision, self._name = match.groups()
        self.model = self._download(self._name)
        # The cache keeps a file as snapshots/COMMIT/NAME; its data must be of the same commit.
        self._revision = self.model.parents[self._name.count("/")].name
        super().__init__(self.model.parent)

    def open(self, location: str) -> HeldFile:
        check_location(location)
        if not (self.model.parent / location).is_file():
            self._download(posixpath.join(posixpath.dirname(self._name), Path(location).as_posix()))
        return super().open(location)

    def _download(self, name: str) -> Path:
        try:
            from huggingface_hub import hf_hub_download
        except ImportError:
            raise ModelError("hf:// needs an extra: pip install 'tensor-engine[hub]'") from None
        try:
            return Path(hf_hub_download(self._repo, name, revision=self._revision))
        except Exception as error:  # Its errors share no base: they come from its HTTP client too.
            cause = " ".join(str(error).split())[:300]
            raise ModelError(f"cannot fetch {name} from {self._repo}: {cause}") from error
