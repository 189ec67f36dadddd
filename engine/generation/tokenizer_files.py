"""A Hugging Face tokenizer's files, and the tokenizer that transformers makes of them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from engine.errors import ModelError
from engine.files.documents import Document
from engine.frontends.folders import ModelFiles

TOKENIZER = "tokenizer.json"
_CONFIG, _SPECIAL, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_TEMPLATE, _PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
_MORE_TEMPLATES = "additional_chat_templates"
#: The keys that name special tokens, in the order in which new ones get their ids.
_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

#: The classes that keep only the vocabulary of tokenizer.json, and their usual special tokens.
_END_OF_TEXT = "<|endoftext|>"
_CLASSES = {
    "Llama": {"unk": "<unk>", "bos": "<s>", "eos": "</s>"},
    "Gemma": {name: f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
    "Qwen2": dict.fromkeys(("unk", "eos", "pad"), _END_OF_TEXT),
    "GPT2": dict.fromkeys(("unk", "bos", "eos"), _END_OF_TEXT),
}
#: The class for each model_type that has one of those.
_CLASS_OF = {"qwen2|qwen2_moe|qwen3|qwen3_moe|qwen3_next": "Qwen2", r"gemma\w*": "Gemma"}
_CLASS_OF |= {"gpt2|gpt_neo|gptj|opt|phi": "GPT2"}
#: For these, transformers takes tokenizer.json as it is, whatever class the files name.
_NO_CLASS = r"m(?:i[sx]|inis)tral\d?|phi3|phimoe|glm4?|gpt_bigcode|smollm3|granite\w*|olmo3"
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MISTRAL_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerSpec:
    """All that a `Tokenizer` is made from, whichever files it came in."""

    label: str
    #: In the format of tokenizer.json.
    definition: dict[str, Any]
    #: `bos_token` and its like, which a chat template sees.
    named_tokens: dict[str, str] = field(default_factory=dict)
    #: Whether the spelling of a special token is ordinary text, even in a chat template.
    split_special_tokens: bool = False
    #: Whether decoding drops the spaces before punctuation.
    clean_up_spaces: bool = False


@dataclass(frozen=True)
class ChatSpec:
    """All that a `ChatTemplate` is made from."""

    #: Their sources, by name.
    templates: dict[str, str]
    #: The added tokens that no message may spell, apart from the special ones. None if not stated.
    control_tokens: list[str] | None = None
    #: If none are stated, whether they are all those that the template spells.
    sanitizes: bool = False


class TokenizerFiles:
    """They are read at once, so as to belong to the weights, and parsed only if text is used."""

    def __init__(self, files: ModelFiles) -> None:
        self._label, self._model = files.label, files.config
        more = [name for name in files.names(_MORE_TEMPLATES) if name.endswith(".jinja")]
        names = [TOKENIZER, _CONFIG, _SPECIAL, _ADDED, _TEMPLATE, _PROCESSOR_TEMPLATE, *more]
        names += [name for name in files.names("") if _version_in(name)]
        self._data = {name: data for name in names if (data := files.read(name)) is not None}

    def tokenizer(self) -> TokenizerSpec:
        config = self._document(_CONFIG)
        versions = [str(name) for name in config.get("fast_tokenizer_files", list) or ()]
        name = max((n for n in versions if "0" < _version_in(n) < "6"), default=TOKENIZER)
        if name not in self._data:
            raise ModelError(f"{self._label} has no {name}, so it takes only token ids")
        try:
            return self._tokenizer(self._document(name).entries, config)
        except ModelError as error:
            raise ModelError(f"cannot read the {name} of {self._label}: {error}") from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"it or a file of its tokens is malformed ({error!r:.100})"
            raise ModelError(f"cannot read the {name} of {self._label}: {cause}") from None

    def chat(self) -> ChatSpec:
        config = self._document(_CONFIG)
        templates = {
            "default" if name == _TEMPLATE else name.partition("/")[2][:-6]: self._text(name)
            for name in self._data
            if name.endswith(".jinja")
        }
        if not templates:
            found = config.entries.get("chat_template")
            found = found or self._document(_PROCESSOR_TEMPLATE).entries.get("chat_template")
            if isinstance(found, list):
                found = {t.get("name"): t.get("template") for t in found if isinstance(t, dict)}
            named = found if isinstance(found, dict) else {"default": found}
            templates = {str(name): text for name, text in named.items() if isinstance(text, str)}
        stated = config.get("chat_control_tokens", list)
        sanitizes = config.need("sanitize_control_tokens", bool, False)
        return ChatSpec(templates, stated and list(map(str, stated)), sanitizes)

    def _tokenizer(self, definition: dict[str, Any], config: Document) -> TokenizerSpec:
        settings = dict(config.entries)
        listed = config.section("added_tokens_decoder").entries
        added = [listed[number] for number in sorted(listed, key=int)]
        if is_legacy := "added_tokens_decoder" not in settings:
            older = self._document(_SPECIAL).entries
            extra = [*_extra_tokens(settings), *_extra_tokens(older)]
            settings |= older
        else:
            extra = _extra_tokens(settings)
        kind = self._class(config, definition)
        usual = {f"{name}_token": token for name, token in _CLASSES.get(kind, {}).items()}
        for document in config.entries, settings:
            if isinstance(by_name := document.get("extra_special_tokens"), dict):
                settings = settings | by_name
        settings = dict.fromkeys(_NAMES) | usual | settings
        named = {
            key: _entry(value)
            for key, value in settings.items()
            if key.endswith("_token") and value and isinstance(value, str | dict)
        }
        specials = [*named.values(), *map(_entry, extra)]
        if is_legacy:
            spellings = {token["content"] for token in specials}
            known = {token["content"] for token in definition.get("added_tokens") or ()}
            ids = self._document(_ADDED).entries
            new = sorted(ids.keys() - known, key=ids.__getitem__)
            added = [{"content": text, "special": text in spellings} for text in new]
        _add_tokens(definition, added, specials, {t["content"] for t in named.values()}, bool(kind))
        if kind:
            _rebuild(definition, kind, config)
        if config.get("fix_mistral_regex", bool) and self._has_old_mistral_regex(definition):
            _fix_mistral_regex(definition)
        forced = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
        cleans = settings.get("clean_up_tokenization_spaces")
        return TokenizerSpec(
            self._label,
            definition,
            {key: token["content"] for key, token in named.items()},
            bool(settings.get("split_special_tokens")),
            bool(cleans and ("merges" not in definition["model"] or settings.get(forced))),
        )

    def _class(self, config: Document, definition: dict[str, Any]) -> str:
        """One of `_CLASSES`, or "". A class is no use with another kind of vocabulary."""
        model_type = self._model.get("model_type", str) or ""
        usual = next((c for types, c in _CLASS_OF.items() if re.fullmatch(types, model_type)), "")
        stated = config.get("tokenizer_class", str) or self._model.get("tokenizer_class", str)
        kind = (
            re.sub("Tokenizer(Fast)?$", "", stated) if stated and model_type != "qwen2" else usual
        )
        if kind not in _CLASSES or re.fullmatch(_NO_CLASS, model_type):
            return ""
        is_bytes = "ByteLevel" in str([definition.get(key) for key in ("pre_tokenizer", "decoder")])
        suits = "merges" in definition["model"] and is_bytes == (kind in ("Qwen2", "GPT2"))
        return kind if suits else ""

    def _has_old_mistral_regex(self, definition: dict[str, Any]) -> bool:
        return (
            len(definition["model"]["vocab"]) > 100_000
            and bool(definition.get("pre_tokenizer"))
            and self._model.need("transformers_version", str, "") < "5"
            and self._model.need("model_type", str, "mistral").endswith(("tral", "tral3"))
        )

    def _text(self, name: str) -> str:
        try:
            return self._data[name].decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ModelError(f"the {name} of {self._label} is not UTF-8 text") from None

    def _document(self, name: str) -> Document:
        return Document.parse(self._data.get(name, b"{}"), f"{self._label}: {name}")


def _version_in(name: str) -> str:
    """The oldest transformers that a file such as tokenizer.4.0.0.json is for."""
    return match[1] if (match := re.fullmatch(r"tokenizer\.([\d.]+)\.json", name)) else ""


def _extra_tokens(settings: dict[str, Any]) -> list[Any]:
    tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return tokens if isinstance(tokens, list) else []


def _entry(token: str | dict[str, Any]) -> dict[str, Any]:
    return ({"content": token} if isinstance(token, str) else token) | {"special": True}


def _add_tokens(
    definition: dict[str, Any],
    added: list[dict[str, Any]],
    specials: list[dict[str, Any]],
    named: set[str],
    is_rebuilt: bool,
) -> None:
    """`added` may change the flags of a token that is there; `specials` only add those missing."""
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    tokens = {token["content"]: token for token in definition.get("added_tokens") or ()}
    last = max([len(vocabulary) - 1, *(token["id"] for token in tokens.values())])

    def wanted() -> Iterator[dict[str, Any]]:
        yield from added
        yield from (token for token in specials if token["content"] not in tokens)

    for token in wanted():
        text, special = token["content"], bool(token.get("special"))
        flags = {flag: token.get(flag, flag == "normalized" and not special) for flag in _FLAGS}
        old = tokens.get(text, {})
        if (number := old.get("id", vocabulary.get(text))) is None:
            number = last = last + 1
        if (new := {"id": number, "content": text} | flags) != old:
            tokens[text] = new | {"special": special or text in named or old.get("special", False)}
    for text in named if is_rebuilt else ():
        tokens[text]["special"] = True
    definition["added_tokens"] = sorted(tokens.values(), key=lambda token: token["id"])


def _rebuild(definition: dict[str, Any], kind: str, config: Document) -> None:
    """Each of `_CLASSES` has its own steps around the vocabulary, whatever the file says."""
    is_sentencepiece = kind in ("Llama", "Gemma")
    prefix = config.need("add_prefix_space", bool, kind == "Llama")
    model = definition["model"]
    model |= {"fuse_unk": is_sentencepiece, "byte_fallback": is_sentencepiece, "dropout": None}
    model |= {
        "ignore_merges": False,
        "unk_token": model.get("unk_token") if kind == "Gemma" else None,
    }
    normalizer, decoder = None, byte_level()
    if is_sentencepiece:
        steps = [replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if kind == "Llama" and prefix:
            steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        decoder = {"type": "Sequence", "decoders": steps}
    if kind == "Llama":
        scheme = "never" if not prefix else "always" if config.get("legacy", bool) else "first"
        words = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    elif kind == "Gemma":
        normalizer, words = replacing(" ", "▁"), splitting({"String": " "}, "MergedWithPrevious")
    elif kind == "Qwen2":
        normalizer = {"type": "NFC"}
        words = in_turn(splitting({"Regex": QWEN2_WORDS}), byte_level(prefix))
    else:
        words = byte_level(prefix) | {"use_regex": True}
    definition |= {"normalizer": normalizer, "pre_tokenizer": words, "decoder": decoder}


def _fix_mistral_regex(definition: dict[str, Any]) -> None:
    old = definition["pre_tokenizer"]
    rest = [byte_level() if old["type"] == "Metaspace" else old]
    rest = old["pretokenizers"][1:] if old["type"] == "Sequence" else rest
    definition["pre_tokenizer"] = in_turn(splitting({"Regex": _MISTRAL_WORDS}), *rest)


def byte_level(prefix: bool = False) -> dict[str, Any]:
    return {
        "type": "ByteLevel",
        "add_prefix_space": prefix,
        "trim_offsets": True,
        "use_regex": False,
    }


def replacing(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def splitting(pattern: dict[str, str], behavior: str = "Isolated") -> dict[str, Any]:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def in_turn(*steps: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", "pretokenizers": list(steps)}
