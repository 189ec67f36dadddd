"""Random blocks of each GGUF type, and tiny models, written and decoded by the gguf package."""

from functools import partial, reduce
from itertools import cycle

import gguf
import numpy as np

from tests import language_models

TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
#: Where a block's float16 scales start, if not at its first byte; and the types that have two.
_SCALES_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ2_0": 64}
_WITH_MINIMUM = "Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"


def random_blocks(name, rows, length, seed=0, extreme=False):
    """Rows of bytes, and their numbers, whose deviation is about `length ** -0.5`.

    If `extreme`, the first two rows have every bit of their codes set, and clear.
    """
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng([seed, rows, length])
    elements, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (rows, length // elements, nbytes), np.uint8)
    if extreme:
        blocks[0], blocks[1] = 255, 0
        blocks[:2, :, 192:208] = 3  # The subscales of Q6_K
    if name == "MXFP4":
        blocks[..., 0] = random.integers(119, 123, blocks.shape[:2])
    else:
        at, count = _SCALES_AT.get(name, 0), 1 + (name in _WITH_MINIMUM)
        scales = blocks[..., at : at + 2 * count].view("f2")
        scales[...] = random.uniform(0.5, 1, scales.shape) * random.choice([-1, 1], scales.shape)
        scales[...] = scales / np.float32(gguf.dequantize(blocks[2:], kind).std() * length**0.5)
    blocks = blocks.reshape(rows, -1)
    return blocks, gguf.dequantize(blocks, kind)


_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_NAMES |= {"model.layers": "blk", "input_layernorm": "attn_norm", "self_attn.o_proj": "attn_output"}
_NAMES |= {
    "post_attention_layernorm": "ffn_norm",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def write_gguf(path, types=("F32",), keys=(), tensors=(), split=0, **changes):
    """The tiny model of `language_models`, with its matrices in these types by turns.

    Gives a function from tokens to logits. A key or a tensor that is None is left out.
    """
    config, kinds = language_models.CONFIG | changes, cycle(types)
    arch, size = config["model_type"], config["head_dim"]
    writer = gguf.GGUFWriter(path, arch, split_max_tensors=split)
    spellings = sorted(language_models.byte_vocabulary().items(), key=lambda item: item[1])
    entries = {
        f"{arch}.context_length": config["max_position_embeddings"],
        f"{arch}.embedding_length": config["hidden_size"],
        f"{arch}.block_count": config["num_hidden_layers"],
        f"{arch}.feed_forward_length": config["intermediate_size"],
        f"{arch}.attention.head_count": config["num_attention_heads"],
        f"{arch}.attention.head_count_kv": config["num_key_value_heads"],
        f"{arch}.attention.key_length": size,
        f"{arch}.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        f"{arch}.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*(text for text, _ in spellings), *language_models.CONTROLS],
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.eos_token_id": language_models.END,
        "tokenizer.chat_template": language_models.TEMPLATE,
    }
    for key, value in (entries | dict(keys)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    weights, stored = language_models.random_weights(config, np.float32), {}
    for seed, (name, numbers) in enumerate(weights.items()):
        kind = next(kinds) if numbers.ndim == 2 else "F32"
        if kind in TYPES:
            data, weights[name] = random_blocks(kind, *numbers.shape, seed)
        else:
            data = gguf.quantize(numbers, gguf.GGMLQuantizationType[kind])
            weights[name] = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
        if arch == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data[np.arange(len(data)).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()]
        stored[reduce(lambda text, pair: text.replace(*pair), _NAMES.items(), name)] = data, kind
    for name, tensor in (stored | dict(tensors)).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial(language_models.forward, config, weights)
