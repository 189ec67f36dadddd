"""The setting `weights` on a checkpoint, which learns from text that it writes itself."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import engine
from engine.runtime.compilation import calibration
from tests.engine.frontends.gguf_samples import write_gguf
from tests.engine.frontends.test_gguf import IDS, error, logits
from tests.language_models import CONFIG, forward, random_weights, write_json

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
SIZES |= {"num_key_value_heads": 4, "tie_word_embeddings": True, "max_position_embeddings": 32}


@pytest.fixture(autouse=True)
def short_text(monkeypatch):
    monkeypatch.setattr(calibration, "_MOST_TOKENS", 256)


def write_with_outliers(folder, **changes):
    """As in trained models, a few inputs of each matrix are far larger than the rest."""
    weights = random_weights(config := CONFIG | SIZES | changes, "f2")
    for name in (name for name in weights if "norm" in name):
        weights[name] *= np.where(np.arange(256) % 20, 0.2, 3)
    save_file(weights, folder / "model.safetensors")
    write_json(folder / "config.json", config)
    return forward(config, {name: array.astype(float) for name, array in weights.items()}, IDS)


def decoded(model, path):
    """The logits of its weights, with no rows rounded."""
    model.executable.save(path, portable=True)
    return logits(path)


def test_what_the_text_shows_lowers_the_error(tmp_path, monkeypatch):
    wanted, errors = write_with_outliers(tmp_path), []
    for name in "learnt", "blind":
        model = engine.load(
            tmp_path, executor="interpreter", weights="int4", cache_dir=tmp_path / name
        )
        errors.append(error(decoded(model, tmp_path / f"{name}.engine"), wanted))
        monkeypatch.setattr(calibration.Quantiser, "moments", lambda _: {})
    assert 0.005 < errors[0] < 0.85 * errors[1]


def test_it_is_done_once_shows_progress_and_repeats(tmp_path, monkeypatch):
    write_with_outliers(tmp_path)
    calls, saved = [], []
    for threads, cache in (1, "a"), (2, "b"), (1, "a"):
        calls.clear()
        settings = {"threads": threads, "cache_dir": tmp_path / cache, "executor": "interpreter"}
        model = engine.load(
            tmp_path, weights="int4", progress=lambda *a: calls.append(a), **settings
        )
        model.executable.save(path := tmp_path / "saved.engine", portable=True)
        saved.append(path.read_bytes())
        assert calls == ([(n + 1, 48) for n in range(48)] if len(saved) < 3 else [])
    assert saved[0] == saved[1] == saved[2]


@pytest.mark.parametrize(("weights", "bits", "most"), [("int8", 9, 0.05), ("int4", 6.2, 0.2)])
def test_a_portable_file_holds_the_codes(tmp_path, weights, bits, most, device):
    wanted = write_with_outliers(tmp_path)
    model = engine.load(tmp_path, weights=weights, device=device)
    got = logits(model.executable, device=device)
    assert 1e-3 < error(got, wanted) < most
    model.executable.save(path := tmp_path / "saved.engine", portable=True)
    assert path.stat().st_size < bits / 16 * (tmp_path / "model.safetensors").stat().st_size
    np.testing.assert_array_equal(logits(path, device=device), got)


def test_only_the_floats_of_a_gguf_file_are_quantised(tmp_path):
    wanted = write_gguf(path := tmp_path / "model.gguf", ["F16", "Q8_0"], **SIZES)(IDS)
    model = engine.load(path, weights="int4", executor="interpreter")
    assert 0.01 < error(decoded(model, tmp_path / "saved.engine"), wanted) < 0.3
    formats = model.executable.compiler.quantised().checkpoint().formats
    assert sorted(format.bits for format, *_ in formats.values()) == [4, 5, 5, 6, 8, 8, 8, 8]


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="it reads /proc")
def test_the_float_model_is_never_resident(tmp_path, monkeypatch):
    write_with_outliers(tmp_path, num_hidden_layers=8, intermediate_size=1024)
    resident, rounded = [], calibration.rounded

    def watched(numbers, *arguments):
        maps = Path("/proc/self/smaps").read_text()
        spans = re.findall(r"^(\w+)-(\w+) .*\n(?:.*\n)*?Rss: +(\d+)", maps, re.MULTILINE)
        at = numbers.ctypes.data
        resident.extend(int(kib) << 10 for a, b, kib in spans if int(a, 16) <= at < int(b, 16))
        return rounded(numbers, *arguments)

    monkeypatch.setattr(calibration, "rounded", watched)
    model = engine.load(
        tmp_path, weights="int8", executor="interpreter", cache_dir=tmp_path / "cache"
    )
    model.executable.compiler.quantised().checkpoint()
    assert len(resident) == 57
    assert max(resident[1:]) < (tmp_path / "model.safetensors").stat().st_size / 3
