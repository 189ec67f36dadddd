"""What config.json says of a decoder in the style of Llama."""

from dataclasses import dataclass

from engine.errors import ModelError, UnsupportedError
from engine.files.documents import Document

#: Each family's class, and what it assumes for a key that config.json leaves out.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", {"max_position_embeddings": 32768, "sliding_window": 4096}),
    "qwen3": (
        "Qwen3ForCausalLM",
        {"max_position_embeddings": 32768, "head_dim": 128, "sliding_window": 4096},
    ),
}
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    head_size: int
    context: int
    epsilon: float
    is_tied: bool
    #: For each layer, how many positions a token sees, itself included; None for all.
    windows: tuple[int | None, ...]

    @classmethod
    def read(cls, config: Document) -> "Architecture":
        family = _family(config)
        config = Document(FAMILIES[family][1] | config.entries, config.label)
        if config.get("quantization_config", dict):
            method = config.section("quantization_config").get("quant_method", str)
            remedy = 'load the float checkpoint with weights="int4"'
            raise UnsupportedError(f"the checkpoint is quantised with {method!r}; {remedy}")
        if (activation := config.need("hidden_act", str, "silu")) not in ("silu", "swish"):
            raise UnsupportedError(f"the activation {activation!r} is not implemented")
        width, heads = (config.positive(key, int) for key in ("hidden_size", "num_attention_heads"))
        key_heads = config.positive("num_key_value_heads", int, heads)
        head_size = config.positive("head_dim", int, width // heads)
        if heads % key_heads or head_size % 2:
            sizes = f"{heads} heads of size {head_size} with {key_heads} for keys"
            raise ModelError(f"{config.label}: there cannot be {sizes}")
        return cls(
            family,
            config.positive("vocab_size", int),
            width,
            config.positive("intermediate_size", int),
            heads,
            key_heads,
            head_size,
            config.positive("max_position_embeddings", int),
            config.positive("rms_norm_eps", float, 1e-6),
            config.need("tie_word_embeddings", bool, False),
            _windows(config, family),
        )


def _family(config: Document) -> str:
    family, classes = config.need("model_type", str), config.get("architectures", list)
    if family not in FAMILIES or (classes and FAMILIES[family][0] not in classes):
        name = f"{classes[0]!r} ({family!r})" if classes else repr(family)
        known = ", ".join(each for each, _ in FAMILIES.values())
        raise UnsupportedError(
            f"the architecture {name} is not implemented; a checkpoint may be {known}. "
            "An ONNX export of the model may work."
        )
    return family


def _windows(config: Document, family: str) -> tuple[int | None, ...]:
    if (layers := config.positive("num_hidden_layers", int)) > _MOST_LAYERS:
        raise ModelError(f"{config.label}: {layers} layers are more than {_MOST_LAYERS}")
    slides = family == "mistral" or (family != "llama" and config.get("use_sliding_window", bool))
    if not slides or config.get("sliding_window", int) is None:
        return (None,) * layers
    window = config.positive("sliding_window", int)
    if family == "mistral":
        return (window,) * layers
    if (kinds := config.get("layer_types", list)) is None:
        first = config.need("max_window_layers", int, 28)
        return tuple(window if layer >= first else None for layer in range(layers))
    if len(kinds) != layers:
        raise ModelError(f"{config.label}: layer_types has {len(kinds)} of {layers} layers")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
