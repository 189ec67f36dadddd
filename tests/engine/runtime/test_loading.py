"""Where a model may come from, and what a bad file or setting gives."""

import gzip
import os
import shutil
import sys
import types

import numpy as np
import onnx
import pytest

import engine
from tests.engine.samples import assert_close, dense, dense_answer, normal, proto
from tests.systems import WINDOWS

X = normal(3, 24)
DATA = dense().SerializeToString()


def load(model, **settings):
    return engine.load(model, device="cpu", **settings)


def save_with_data(model, path, location="weights.bin"):
    path.with_name(location).unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def test_every_public_name_exists():
    assert all(getattr(engine, name) for name in engine.__all__)
    with pytest.raises(AttributeError):
        _ = engine.laod


def test_a_model_may_be_a_path_bytes_or_a_proto(tmp_path, monkeypatch):
    path = tmp_path / "a módel.onnx"
    path.write_bytes(DATA)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    origins = [path, str(path), "~/a módel.onnx", DATA, bytearray(DATA), memoryview(DATA), dense()]
    for origin in [*origins, engine.compile(DATA, device="cpu")]:
        assert_close(load(origin)(x=X)["y"], dense_answer(X))


def test_loading_leaves_the_callers_proto_alone():
    model = dense()
    load(model)
    assert model.SerializeToString() == DATA


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (DATA[: len(DATA) // 2], "truncated"),
        (DATA[:2], "truncated"),
        (b"just some text\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "a web page"),
        (b"PK\x03\x04" + bytes(30), "a zip archive"),
        (gzip.compress(DATA), "gzip"),
        (b"\x14\0\0\0ORTM" + bytes(30), "ONNX Runtime's own format"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_model_is_named_with_its_cause(tmp_path, contents, cause):
    path = tmp_path / "model.onnx"
    path.write_bytes(contents)
    with pytest.raises(engine.ModelError, match=f"model.onnx is .*{cause}"):
        load(path)


def test_what_cannot_be_read_is_named(tmp_path):
    with pytest.raises(engine.ModelError, match=r"absent\.onnx: No such file"):
        load(tmp_path / "absent.onnx")
    with pytest.raises(engine.ModelError, match="has no ONNX model"):
        load(tmp_path)
    with pytest.raises(engine.ModelError, match="it is a device"):
        load(os.devnull)
    with pytest.raises(engine.ModelError, match="a path, bytes"):
        load(3)


def test_descriptive_text_that_is_not_utf8_does_no_harm():
    model = dense()
    model.producer_name = model.doc_string = "caf?"
    data = model.SerializeToString().replace(b"caf?", b"caf\xe9")
    assert engine.compile(data, device="cpu").metadata.producer == "caf\ufffd"


def test_external_data(tmp_path):
    path, x = save_with_data(dense(600), tmp_path / "model.onnx"), normal(2, 600)
    assert_close(load(path)(x=x)["y"], dense_answer(x))
    save_with_data(dense(600, seed=1), path)
    assert_close(load(path)(x=x)["y"], dense_answer(x, seed=1))
    with pytest.raises(engine.ModelError, match="load the model by its path"):
        load(path.read_bytes())
    os.truncate(tmp_path / "weights.bin", 1000)
    with pytest.raises(engine.ModelError, match=r"'weights\.bin' is truncated"):
        load(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(engine.ModelError, match=r"'weights\.bin' is missing"):
        load(path)


@pytest.mark.parametrize("location", ["../weights.bin", "a/../../weights.bin", "{}/weights.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    model = onnx.load(save_with_data(dense(), tmp_path / "model.onnx"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    (tmp_path / "inner" / "a").mkdir(parents=True)
    (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(engine.ModelError, match="outside the model's folder"):
        load(tmp_path / "inner" / "model.onnx")


def ranked(width):
    """It is traced again for each rank of `x`, which reads the file again."""
    return proto("g (float[] x) => (float[] y) { y = MatMul(x, w) }", {"w": normal(width, width)})


def test_a_model_works_after_its_files_are_deleted(tmp_path):
    model = load(save_with_data(ranked(600), tmp_path / "model.onnx"))
    for file in tmp_path.iterdir():
        file.unlink()
    x = normal(2, 600)
    assert_close(model(x=x)["y"], x @ normal(600, 600))


def test_a_file_that_is_written_over_never_mixes_two_models(tmp_path):
    path = save_with_data(ranked(600), tmp_path / "model.onnx")
    model, x = load(path, cache_dir=tmp_path / "cache"), normal(2, 600)
    model(x=x)
    (tmp_path / "weights.bin").write_bytes(b"")
    assert_close(model(x=x)["y"], x @ normal(600, 600))
    with pytest.raises(engine.ModelError, match="has changed since it was loaded"):
        model(x=x[0])


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"device": "tpu"}, engine.DeviceError, "unknown device 'tpu'"),
        ({"device": "cuda:99"}, engine.DeviceError, "(?i)cuda|GPU"),
        ({"placement": {"x": "tpu"}}, engine.DeviceError, "unknown device 'tpu'"),
        ({"thread": 2}, engine.ConfigError, "did you mean 'threads'"),
        ({"allocator": "poled"}, engine.ConfigError, "poled"),
        ({"config": "absent.toml"}, engine.ConfigError, "cannot read config file"),
        ({"constants": {}}, engine.ConfigError, "late-bound"),
    ],
)
def test_a_bad_setting_fails_at_load(settings, error, message):
    with pytest.raises(error, match=message):
        engine.load(DATA, **{"device": "cpu"} | settings)


def test_an_absurd_request_fails_at_once_and_leaks_nothing():
    model = load(proto("g (int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }"))
    with pytest.raises(engine.OutOfMemoryError, match=f"asked for {4 << 40} bytes"):
        model(n=[1 << 40])
    assert model.memory_stats()["cpu"].live == 0
    assert np.array_equal(model(n=[3])["y"], np.zeros(3))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub's client, over one repository, and lists what it is asked for."""
    (tmp_path / "remote" / "onnx").mkdir(parents=True)
    save_with_data(dense(), tmp_path / "remote" / "onnx" / "model.onnx")
    asked = []

    def download(repo, name, revision=None):
        asked.append((repo, name, revision))
        local = tmp_path / "snapshots" / "commit" / name
        local.parent.mkdir(parents=True, exist_ok=True)
        remote = (tmp_path / "remote" / name).resolve(strict=True)
        shutil.copy(remote, local) if WINDOWS else local.symlink_to(remote)  # As the client does.
        return str(local)

    client = types.SimpleNamespace(hf_hub_download=download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)
    return asked


def test_a_hub_model_comes_with_the_data_of_the_same_commit(hub):
    assert_close(load("hf://owner/repo@v1/onnx/model.onnx")(x=X)["y"], dense_answer(X))
    assert [each for each in hub if "adapter_config.json" not in each[1]] == [
        ("owner/repo", "onnx/model.onnx", "v1"),
        ("owner/repo", "onnx/weights.bin", "commit"),
    ]


def test_an_adapter_is_found_on_a_hub_that_lists_no_files(hub, tmp_path):
    (tmp_path / "remote" / "adapter_config.json").write_text("{}")
    with pytest.raises(engine.UnsupportedError, match="adapter"):
        load("hf://owner/repo/onnx/model.onnx")


def test_a_bad_hub_address_is_explained(hub, monkeypatch):
    with pytest.raises(engine.ModelError, match="names no repository"):
        load("hf://owner")
    with pytest.raises(engine.ModelError, match=r"cannot fetch other\.onnx from owner/repo"):
        load("hf://owner/repo/other.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(engine.ModelError, match=r"tensor-engine\[hub\]"):
        load("hf://owner/repo/onnx/model.onnx")
