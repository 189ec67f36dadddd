"""`adapter=`, against the same model with the adapter added to its weights."""

import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file

import engine
from tests.engine.frontends.gguf_samples import write_gguf
from tests.engine.frontends.test_gguf import IDS, error, logits
from tests.language_models import (
    CONFIG,
    assert_greedy,
    forward,
    random_weights,
    write_checkpoint,
    write_export,
    write_json,
)

Q, DOWN, TABLE = (
    "model.layers.0.self_attn.q_proj",
    "model.layers.1.mlp.down_proj",
    "model.embed_tokens",
)
INTERPRETED = {"executor": "interpreter"}


def write_adapter(folder, weights, scales, whole=(), **settings):
    """`scales` has what the settings should make of each module. Gives the merged weights."""
    random, tensors = np.random.default_rng(0), dict(whole)
    merged = {"lm_head.weight": weights[f"{TABLE}.weight"]} | weights | tensors
    for module, scale in scales.items():
        rows, length = merged[f"{module}.weight"].shape
        b, a = (random.normal(0, 0.1, shape).astype("f4") for shape in ((rows, 4), (4, length)))
        merged[f"{module}.weight"] = merged[f"{module}.weight"] + scale * b @ a
        pair = {"lora_A.weight": a, "lora_B.weight": b}
        if module == TABLE:
            pair = {"lora_embedding_A": b.T.copy(), "lora_embedding_B": a.T.copy()}
        tensors |= {f"{module}.{name}": array for name, array in pair.items()}
    folder.mkdir(exist_ok=True)
    stored = {f"base_model.model.{name}": array for name, array in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_dora": False, "loftq_config": {}}
    write_json(folder / "adapter_config.json", usual | settings)
    return merged


@pytest.mark.parametrize(
    ("tied", "scales", "whole", "settings"),
    [
        (False, {Q: 2, DOWN: 2}, {}, {}),
        (False, {Q: 4, DOWN: 1}, {}, {"use_rslora": True, "alpha_pattern": {"down_proj": 2}}),
        (True, {TABLE: 2}, {}, {}),
        (True, {"lm_head": 2}, {}, {}),
        (True, {Q: 2}, {"lm_head.weight": np.eye(258, 64, dtype="f4")}, {}),
        (True, {Q: 2}, {f"{TABLE}.weight": np.eye(258, 64, dtype="f4") + 1}, {}),
    ],
)
def test_over_safetensors(tmp_path, tied, scales, whole, settings):
    base = write_checkpoint(tmp_path / "base", np.float32, tie_word_embeddings=tied)
    weights = random_weights(config := CONFIG | {"tie_word_embeddings": tied}, "f4")
    merged = write_adapter(tmp_path / "lora", weights, scales, whole, **settings)
    got = logits(tmp_path / "base", adapter=tmp_path / "lora", **INTERPRETED)
    assert error(got, forward(config, merged, IDS)) < 1e-4 < 0.01 < error(got, base(IDS))


def test_over_gguf_then_saved_and_pickled(tmp_path):
    base = write_gguf(path := tmp_path / "model.gguf", ["Q4_0"])
    merged = write_adapter(tmp_path / "lora", base.args[1], {Q: 2, DOWN: 2})
    wanted = forward(CONFIG, merged, IDS)
    assert error(logits(path, device="cpu"), base(IDS)) < 0.04  # It has its own place in the cache.
    executable = engine.compile(path, device="cpu", adapter=tmp_path / "lora")
    got = logits(pickle.loads(pickle.dumps(executable)), device="cpu")
    assert error(got, wanted) < 0.04 < error(got, base(IDS))
    executable.save(saved := tmp_path / "saved.engine", portable=True)
    assert error(logits(saved), wanted) < 1e-4


def test_one_beside_the_model_is_applied_when_it_is_named(tmp_path):
    write_checkpoint(tmp_path, np.float32)
    merged = write_adapter(tmp_path, random_weights(CONFIG, "f4"), {Q: 2, DOWN: 2})
    with pytest.raises(engine.UnsupportedError, match="its folder as adapter="):
        engine.Generator(tmp_path)
    tokens = engine.Generator(tmp_path, adapter=tmp_path, **INTERPRETED).tokens(
        IDS, max_new_tokens=6
    )
    assert_greedy(lambda ids: forward(CONFIG, merged, ids), IDS, list(tokens))


@pytest.mark.parametrize(
    ("built", "settings", "message"),
    [
        ({}, {"use_dora": True}, "use_dora = True is not implemented"),
        ({}, {"peft_type": "IA3"}, "peft_type = 'IA3' is not implemented"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa' is not"),
        ({}, {"alpha_pattern": {"(a+)+b": 1}}, "alpha_pattern = .* is not implemented"),
        ({"intermediate_size": 32}, {}, "adapter is for another model: its model.layers.1.mlp"),
        ({"num_hidden_layers": 1}, {}, "no use for model.layers.1.mlp.down_proj.weight's lora_a"),
    ],
)
def test_refusals(tmp_path, built, settings, message):
    write_checkpoint(tmp_path / "base", **built)
    write_adapter(tmp_path / "lora", random_weights(CONFIG, "f4"), {DOWN: 2}, **settings)
    with pytest.raises(engine.EngineError, match=message):
        logits(tmp_path / "base", adapter=tmp_path / "lora", **INTERPRETED)


def test_what_is_no_adapter_and_what_takes_none(tmp_path):
    write_export(export := tmp_path / "export" / "model.onnx")
    with pytest.raises(engine.EngineError, match=r"not a PEFT adapter: .*adapter_config\.json"):
        engine.load(export, adapter=tmp_path)
    write_adapter(tmp_path / "lora", random_weights(CONFIG, "f4"), {DOWN: 2})
    with pytest.raises(engine.ConfigError, match="adapter= needs a safetensors or GGUF model"):
        engine.load(export, adapter=tmp_path / "lora")
