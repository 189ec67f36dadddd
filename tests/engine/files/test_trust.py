"""A model is data: it brings no machine code, and reads no file outside its folder."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import engine
import engine.ort
from engine.files.hub import Repository
from engine.frontends.folders import ModelFiles
from tests.engine.samples import assert_close, dense, dense_answer, normal, proto

X = normal(2, 24)
SECRET = b"my private notes"


@pytest.fixture
def saved(tmp_path):
    engine.compile(dense(), device="cpu").save(tmp_path / "m.engine")
    return tmp_path / "m.engine"


@pytest.mark.parametrize("load", [engine.load, engine.compile, engine.ort.InferenceSession])
@pytest.mark.parametrize("name", ["model.onnx", "config.json", "m", "m.engine.onnx", None])
def test_a_saved_executable_under_another_name_or_as_bytes_is_refused(saved, load, name):
    origin = shutil.copy(saved, saved.with_name(name)) if name else saved.read_bytes()
    with pytest.raises(engine.ModelError, match=r"machine code.*trust_machine_code"):
        load(origin)


def test_it_loads_by_its_own_name_or_on_request(saved):
    capitals = shutil.copy(saved, saved.with_name("N.ENGINE"))
    trusted = engine.load(saved.read_bytes(), trust_machine_code=True)
    for model in engine.load(saved), engine.load(capitals), trusted:
        assert_close(model(x=X)["y"], dense_answer(X))
    assert_close(engine.ort.InferenceSession(saved).run(None, {"x": X})[0], dense_answer(X))


@pytest.mark.parametrize("load", [engine.load, engine.Generator])
@pytest.mark.parametrize("name", ["model.onnx", "m.engine", "m.engine/", "./m.Engine"])
def test_a_folder_cannot_choose_machine_code(saved, load, name):
    (folder := saved.parent / "folder.engine").mkdir()
    shutil.copy(saved, folder / name)
    config = {"model": {"decoder": {"filename": name}}}
    (folder / "genai_config.json").write_text(json.dumps(config))
    with pytest.raises(engine.ModelError, match="machine code"):
        load(folder)


def test_the_hub_gives_no_machine_code(saved, monkeypatch):
    monkeypatch.setattr(Repository, "fetch", lambda self, path: saved)
    with pytest.raises(engine.ModelError, match="machine code"):
        engine.load("hf://owner/repo/m.engine")
    model = engine.load("hf://owner/repo/m.engine", trust_machine_code=True)
    assert_close(model(x=X)["y"], dense_answer(X))


def reader_of(location):
    """A model that gives out the first bytes of a file."""
    model = proto("g (uint8[16] x) => (uint8[16] y) { y = Add(x, w) }")
    weight = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.UINT8, dims=[16])
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    return model.SerializeToString()


def read_through(location, model, files):
    """`files` are bytes, or the target of a link, by path."""
    for name, contents in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, str):
            os.symlink(contents, name)
        else:
            Path(name).write_bytes(contents or reader_of(location))
    return engine.load(model, device="cpu")(x=np.zeros(16, np.uint8))["y"].tobytes()


MODEL, SNAPSHOT = b"", "hub/models--a--b/snapshots/c"


@pytest.mark.needs("getuid")
@pytest.mark.parametrize(
    ("location", "files"),
    [
        ("w", {"m/model.onnx": MODEL, "m/w": "../private/notes"}),
        ("d/notes", {"m/model.onnx": MODEL, "m/d": "../private"}),
        ("w", {"m/model.onnx": MODEL, "m/w": "v", "m/v": "../private/notes"}),
        ("w", {"m/model.onnx": MODEL, "m/w": "../m2/notes", "m2/notes": SECRET}),
        ("w", {"m/model.onnx": "../real", "real": MODEL, "m/w": "../private/notes"}),
        ("w", {f"{SNAPSHOT}/model.onnx": MODEL, f"{SNAPSHOT}/w": "../../../../private/notes"}),
        (
            "w",
            {
                f"{SNAPSHOT}/model.onnx": MODEL,
                f"{SNAPSHOT}/w": "../../blobs/notes",
                "hub/models--a--b/blobs": "../../private",
            },
        ),
    ],
)
def test_no_link_leads_out_of_the_folder(tmp_path, monkeypatch, location, files):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(engine.ModelError, match="leads out of the model's folder"):
        read_through(location, next(iter(files)), files | {"private/notes": SECRET})


@pytest.mark.needs("getuid")
@pytest.mark.parametrize(
    "files",
    [
        {"m/model.onnx": MODEL, "m/w": "data/w", "m/data/w": SECRET},
        {"m/model.onnx": "../s/1", "m/w": "../s/2", "s/1": MODEL, "s/2": SECRET},
        {
            f"{SNAPSHOT}/onnx/model.onnx": "../../../blobs/1",
            f"{SNAPSHOT}/onnx/w": "../../../blobs/2",
            "hub/models--a--b/blobs/1": MODEL,
            "hub/models--a--b/blobs/2": "../../blobs/ab/2",
            "hub/blobs/ab/2": SECRET,
        },
    ],
)
def test_links_within_a_model_and_those_of_the_hubs_cache_are_followed(
    tmp_path, monkeypatch, files
):
    monkeypatch.chdir(tmp_path)
    os.symlink(os.path.dirname(next(iter(files))), "linked")
    assert read_through("w", "linked/model.onnx", files) == SECRET


@pytest.mark.needs("getuid")
def test_a_chat_template_cannot_be_a_private_file(tmp_path):
    (tmp_path / "notes").write_bytes(SECRET)
    (folder := tmp_path / "m").mkdir()
    onnx.save(dense(), folder / "model.onnx")
    os.symlink("../notes", folder / "chat_template.jinja")
    with pytest.raises(engine.ModelError, match="leads out of the model's folder"):
        ModelFiles(folder).read("chat_template.jinja")
