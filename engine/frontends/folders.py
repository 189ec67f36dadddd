"""A language model's folder, here or on the Hub: which file is the model, and what lies beside."""

import os
import posixpath
import re
import warnings
from pathlib import Path

from engine import families
from engine.errors import ModelError
from engine.files.adapters import refuse_adapter
from engine.files.documents import Document
from engine.files.folder import check_location, follow_links
from engine.files.hub import Repository, locate
from engine.frontends.checkpoints.safetensors import INDEX, WHOLE
from engine.frontends.file_types import CONFIG, SAVED_SUFFIX

GENAI = "genai_config.json"
#: Where Optimum and transformers.js put their exports, below the tokenizer and the configs.
_EXPORTS = "onnx"
#: Exports that take a cache, and their variants, each in order of preference.
_DECODERS = ("model", "decoder_model_merged", "decoder_with_past_model")
_VARIANTS = (None, "q4", "int8", "quantized", "uint8", "fp16", "q4f16")
_EXPORT = re.compile(rf"(?:{_EXPORTS}/)?({'|'.join(_DECODERS)})(?:_(\w+))?\.onnx")
_MOST_LISTED = 12


class ModelFiles:
    """`origin` is a folder or a repository, or the model's file in one."""

    def __init__(self, origin: str | os.PathLike[str]) -> None:
        if not isinstance(origin, str | os.PathLike):
            raise ModelError(f"a language model is a path or hf://owner/repo, not {origin!r:.60}")
        self._files, path = locate(origin)
        path = posixpath.normpath(path) if path else path
        folder, named = posixpath.split(path) if self._files.is_file(path) else (path, "")
        has_config = any(self._files.is_file(f"{folder}/{name}") for name in (CONFIG, GENAI))
        if posixpath.basename(folder) == _EXPORTS and not has_config:
            folder, named = posixpath.dirname(folder), named and f"{_EXPORTS}/{named}"
        self._folder, self.label = folder, os.fspath(origin)
        refuse_adapter(self._files, folder, self.label)
        self.genai, self.config = self.document(GENAI).section("model"), self.document(CONFIG)
        #: What `engine.load` takes.
        self.model = self._address(named or self._choose(exports_only=folder != path))

    def read(self, name: str) -> bytes | None:
        path = posixpath.join(self._folder, name)
        if not self._files.is_file(path):
            return None
        file = self._files.fetch(path)
        try:
            # Any file can be read as a template, whose text then reaches the prompt.
            is_json = name.endswith(".json")
            return (
                file if is_json else follow_links(file, file.parents[name.count("/")])
            ).read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {self._address(name)}: {error.strerror}") from None

    def document(self, name: str) -> Document:
        """An empty one, if there is no such file."""
        data = self.read(name)
        return Document.parse(b"{}" if data is None else data, self._address(name))

    def _choose(self, exports_only: bool) -> str:
        if self.genai.entries:
            name = self.genai.section("decoder").need("filename", str)
            check_location(name)
            if Path(name).name.lower().endswith(SAVED_SUFFIX):
                text = f"{GENAI} names {name}, which would be run as machine code"
                raise ModelError(f"{self.label}: {text}; if you trust it, give that file's path")
            return name
        names = [*self.names(""), *self.names(_EXPORTS)]
        exports = sorted((name for name in names if name.endswith(".onnx")), key=_preference)
        weights = {WHOLE, INDEX, self.config.get("transformers_weights", str)}
        is_checkpoint = CONFIG in names and not weights.isdisjoint(names)
        is_known = families.is_known(self.config.get("model_type", str)) and not exports_only
        choices = [CONFIG] * (is_checkpoint and (is_known or not exports)) + exports
        if not choices:
            raise ModelError(self._nothing_found())
        if len(choices) > 1:
            chosen = "the safetensors checkpoint" if choices[0] == CONFIG else choices[0]
            others = ", ".join(choices[1:_MOST_LISTED])
            text = f"{self.label}: using {chosen}; add a file to the path for another: {others}"
            warnings.warn(text, stacklevel=4)
        return choices[0]

    def _nothing_found(self) -> str:
        if not isinstance(self._files, Repository) and not os.path.isdir(self._folder):
            return f"there is no folder {self.label}; a repository is written hf://owner/repo"
        text = f"{self.label} has no ONNX model, and no {CONFIG} with safetensors"
        if not isinstance(self._files, Repository):
            return text
        nested = [
            posixpath.dirname(name) for name in self._files.paths if name.endswith(f"/{GENAI}")
        ]
        return text + f"; add one of its folders: {', '.join(nested[:_MOST_LISTED])}" * bool(nested)

    def names(self, below: str) -> list[str]:
        found = self._files.list(posixpath.join(self._folder, below))
        return [posixpath.join(below, name) for name in found]

    def _address(self, name: str) -> str:
        return self._files.address(posixpath.join(self._folder, name))


def _preference(name: str) -> tuple[int, int, str]:
    if (match := _EXPORT.fullmatch(name)) is None:
        return len(_DECODERS), 0, name
    return _DECODERS.index(match[1]), (*_VARIANTS, match[2]).index(match[2]), name
