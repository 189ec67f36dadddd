"""Small models of transformers and torchvision, with random weights, beside eager mode.

Nothing may be left to PyTorch: `engine.load` would refuse it, and the fixture `left` would fail.
"""

import os

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import engine
from tests.engine.pytorch.ways import compiled, loaded

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SMALL, "intermediate_size": 48, "vocab_size": 99}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False}


def tokens(size):
    mask = torch.ones(size, 5 * size, dtype=torch.int64)
    mask[-1, -2:] = 0
    return {"input_ids": torch.randint(3, 99, mask.shape), "attention_mask": mask}


def pairs(size):
    return {**tokens(size), "decoder_input_ids": torch.randint(3, 99, (size, size + 2))}


def images(size):
    return {"pixel_values": torch.randn(size, 3, 32, 32)}


def speech(size):
    return {"input_values": torch.randn(size, 400 * size)}


def spectra(size):
    ids = torch.randint(3, 99, (size, size + 2))
    return {"input_features": torch.randn(size, 8, 24), "decoder_input_ids": ids}


#: For each type of model: its inputs, and its configuration.
TRANSFORMERS = {
    "bert": (tokens, TEXT),
    "llama": (tokens, DECODER),
    "gpt2": (tokens, {**SMALL, "vocab_size": 99, "use_cache": False}),
    "t5": (pairs, {**SMALL, "vocab_size": 99, "d_ff": 48, "d_kv": 8, "use_cache": False}),
    "deberta-v2": (
        tokens,
        {**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    ),
    "mixtral": (tokens, {**DECODER, "num_local_experts": 4, "sliding_window": 4}),
    "mamba": (
        tokens,
        {
            "hidden_size": 16,
            "use_associative_scan": False,
            "num_hidden_layers": 1,
            "vocab_size": 99,
            "use_cache": False,
        },
    ),
    "vit": (images, {**SMALL, "intermediate_size": 48, "image_size": 32, "patch_size": 8}),
    "swin": (
        images,
        {
            "image_size": 32,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2, 2],
            "num_heads": [2, 2],
            "window_size": 4,
        },
    ),
    "convnext": (
        images,
        {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "layer_scale_init_value": 0.5},
    ),
    "wav2vec2": (
        speech,
        {
            **TEXT,
            "conv_dim": [8, 8],
            "conv_stride": [5, 4],
            "conv_kernel": [10, 4],
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 2,
        },
    ),
    "whisper": (
        spectra,
        {
            "d_model": 24,
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 32,
            "decoder_ffn_dim": 32,
            "num_mel_bins": 8,
            "max_source_positions": 12,
            "vocab_size": 99,
            "pad_token_id": 0,
            "use_cache": False,
        },
    ),
}
TORCHVISION = {
    "mobilenet_v3_small": {},
    "shufflenet_v2_x0_5": {},
    "squeezenet1_1": {},
    "lraspp_mobilenet_v3_large": {"weights_backbone": None},
}
#: Each takes seconds, so only a thorough run has every model in both ways.
QUICK = {("bert", compiled), ("llama", loaded), ("t5", loaded), ("convnext", loaded)}


def cases(names):
    every = [(name, way) for name in names for way in (loaded, compiled)]
    return [case for case in every if case in QUICK or os.environ.get("ENGINE_TEST_THOROUGH")]


def opened(way, module, example):
    """Dynamo opens the sizes that change. With all of them open, it takes minutes over Swin."""
    if way is loaded:
        return engine.load(module, example_inputs=example, device="cpu")
    return torch.compile(module, backend="tensor_engine", options={"device": "cpu"})


def agree(got, want):
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert b.abs().max() > 0
        torch.testing.assert_close(a, b, rtol=1e-3, atol=1e-4 * float(b.abs().max()))


@pytest.mark.parametrize(("name", "way"), cases(TRANSFORMERS))
def test_transformers(name, way):
    make, settings = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, **settings)
    module = transformers.AutoModel.from_config(config).eval()
    model = opened(way, module, make(2))
    for inputs in make(2), make(3):
        agree(model(**inputs), module(**inputs))


@pytest.mark.parametrize(("name", "way"), cases(TORCHVISION))
def test_torchvision(name, way):
    models = pytest.importorskip("torchvision.models")
    module = models.get_model(name, **TORCHVISION[name])
    for norm in module.modules():  # With the statistics of a new model, the signal dies away.
        norm.momentum = 1.0
    module(torch.randn(8, 3, 64, 64))
    model = opened(way, module.eval(), (torch.randn(2, 3, 64, 64),))
    for image in torch.randn(2, 3, 64, 64), torch.randn(3, 3, 64, 96):
        agree(model(image), module(image))
