"""Model families, by the `model_type` of config.json. A family is imported when it is needed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from engine.errors import UnsupportedError
from engine.files.documents import Document

if TYPE_CHECKING:
    from engine.ir import Value
    from engine.nn import Step, Weights

#: Each one's module here, and its class, which is named as in transformers less "ForCausalLM".
BUILT_IN = {
    "llama": ("llama", "Llama"),
    "mistral": ("mistral", "Mistral"),
    "ministral": ("mistral", "Ministral"),
    "qwen2": ("qwen2", "Qwen2"),
    "qwen3": ("qwen3", "Qwen3"),
}
#: Nothing can tell whether one of these still means what it did, so its programs are not cached.
REGISTERED: dict[str, type[Family]] = {}
#: Keys that transformers heeds in every family, and that none implements here.
_REFUSED = "per_layer_config", "attention_chunk_size", "kv_sharing_modes", "configuration_files"


class Family(Protocol):
    """A frozen config, and the model as a function of it. It knows no file format and no device."""

    #: What transformers assumes for a key that config.json leaves out.
    DEFAULTS: ClassVar[dict[str, Any]]

    @classmethod
    def read(cls, config: Document) -> Family: ...

    def logits(self, step: Step, w: Weights) -> Value: ...


F = TypeVar("F", bound=type[Family])


def family(model_type: str) -> Callable[[F], F]:
    """Registers a class as the meaning of a `model_type`, in place of any built-in one."""

    def register(kind: F) -> F:
        REGISTERED[model_type] = kind
        return kind

    return register


def is_known(model_type: str | None) -> bool:
    return model_type in BUILT_IN or model_type in REGISTERED


def read_family(config: Document) -> Family:
    model_type, classes = config.need("model_type", str), config.get("architectures", list)
    names = [name for _, name in BUILT_IN.values()] + [k.__name__ for k in REGISTERED.values()]
    # The type alone chooses the layers. Any other class has another head, or code of its own.
    served = {f"{name}{end}".lower() for name in names for end in ("ForCausalLM", "Model")}
    if not is_known(model_type) or (classes and served.isdisjoint(str(c).lower() for c in classes)):
        name = f"{classes[0]!r} ({model_type!r})" if classes else repr(model_type)
        known = ", ".join(f"{name}ForCausalLM" for name in names)
        raise UnsupportedError(
            f"the architecture {name} is not implemented; a checkpoint may be {known}. "
            "An ONNX export of the model may work."
        )
    for key in filter(config.entries.get, _REFUSED):
        raise UnsupportedError(f"{config.label}: {key} is not implemented")
    if not config.entries.get("is_causal", True):
        raise UnsupportedError(f"{config.label}: is_causal must be true")
    if (kind := REGISTERED.get(model_type)) is None:
        module, name = BUILT_IN[model_type]
        kind = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return kind.read(Document(kind.DEFAULTS | config.entries, config.label))
