"""What each release pickled still loads. The fixtures are never made again."""

import gc
import importlib
import os
import pathlib
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import engine
import engine.ort
from engine import pickle_names
from engine.values import Closure, Tagged
from tests.engine.samples import ROOT, assert_close, dense, dense_answer, normal

OLD = Path(__file__).parent / "storage"
X, Y = np.float32([[1, 1], [2, -1]]), np.float32([[4, 0], [0, 8]])


@pytest.fixture(autouse=True)
def paths_from_linux(monkeypatch):
    """The old pickles were made there, and Windows cannot make the class of their paths."""
    monkeypatch.setattr(pathlib, "PosixPath", type(Path()))


def check_all(loaded):
    for name in ("onnx", "module", "saved"):
        assert_close(loaded[name].run({"x": X})[0], Y)
    assert_close(loaded["session"].run(None, {"x": X})[0], Y)
    assert_close(engine.load(loaded["executable"])(x=X)["y"], Y)
    assert_close(loaded["profiler"].run({"x": X})[0], Y)
    assert_close(loaded["machine"].invoke("main", X)[0], Y)
    assert loaded["onnx"].config.for_device("cpu").allocator == "naive"


def test_old_pickles_load_and_pickle_again_as_plain_data():
    loaded = pickle.loads((OLD / "models_v1.pickle").read_bytes())
    check_all(loaded)
    assert loaded.pop("port") == loaded["onnx"].inputs[0]
    assert loaded.pop("metadata").functions[0].inputs[0].shape == (-1, 2)
    again = pickle.dumps(loaded, protocol=3)
    check_all(pickle.loads(again))
    named = {name for op, name, _ in pickletools.genops(again) if op.name == "GLOBAL"}
    assert named == {"engine _restore"}
    level = pickle.loads(again)["session"].get_session_options().graph_optimization_level
    assert level is engine.ort.GraphOptimizationLevel.ORT_ENABLE_ALL


def test_old_pickles_of_files_by_path_hub_folders_late_constants_and_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The pickle has this file's checksum and its path, which is relative.
    Path("large.onnx").write_bytes(large_model())
    loaded = pickle.loads((OLD / "others_v1.pickle").read_bytes())
    for name in ("large", "hub", "late arrays", "late file"):
        x = normal(2, loaded[name].inputs[0].shape[1])
        want = x if name == "large" else dense_answer(x)
        assert_close(loaded[name](x=x)["y"], want)
        assert_close(pickle.loads(pickle.dumps(loaded[name]))(x=x)["y"], want)
    tagged, closure = loaded["values"]
    assert (type(tagged), tagged.tag, tagged.fields) == (Tagged, 1, (2,))
    assert (type(closure), closure.function) == (Closure, "f")
    Path("large.onnx").write_bytes(large_model()[:-1] + b"y")
    with pytest.raises(engine.ModelError, match="has changed since the model was pickled"):
        pickle.loads((OLD / "others_v1.pickle").read_bytes())


def large_model():
    """The identity, with an unknown field that makes it too large to be pickled whole."""
    graph = b'\n\x10\n\x01x\x12\x01y"\x08Identity\x12\x01g'
    port = b"\x12\x0e\n\x0c\x08\x01\x12\x08\n\x02\x08\x02\n\x02\x08\x03"
    graph += b"Z\x13\n\x01x" + port + b"b\x13\n\x01y" + port
    return (
        b"\x08\n:"
        + bytes([len(graph)])
        + graph
        + b"B\x02\x10\x15\x9a\x06\x80\x80\x80\x01"
        + b"x" * 2**21
    )


def test_a_new_pickle_keeps_external_data(tmp_path):
    import onnx

    onnx.save(dense(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    data = pickle.dumps(engine.load(tmp_path / "m.onnx", device="cpu", cache_dir=tmp_path / "c"))
    gc.collect()  # Windows deletes no file that is mapped.
    shutil.rmtree(tmp_path)
    assert_close(pickle.loads(data)(x=normal(2, 24))["y"], dense_answer(normal(2, 24)))


@pytest.mark.parametrize("fixture", ["values_v1.pickle", "all_v2.pickle"])
def test_graphs_and_plain_values_of_each_release_load(fixture):
    loaded = pickle.loads((OLD / fixture).read_bytes())
    if fixture == "all_v2.pickle":
        check_all(loaded)
    machine = engine.VirtualMachine(engine.compile(loaded["graph"], device="cpu"))
    assert_close(machine.invoke("main", X)[0], Y)
    assert machine.invoke("total", loaded["tree"])[0] == 3
    assert machine.invoke("halved", np.float32([4, 1]))[0].tolist() == [0.5, 0.125]
    assert (
        engine.load(dense(), config=loaded["config"]).config.for_device("cpu") == loaded["settings"]
    )
    assert loaded["signature"].inputs[0].shape == ("n", 2)
    assert loaded["options"].intra_op_num_threads == 1
    assert loaded["operations"][0].flops > 0
    assert loaded["trace"].events == (4096, -1)
    assert_close(loaded["ortvalue"].numpy(), X)


@pytest.mark.parametrize("fixture", sorted(path.name for path in OLD.glob("*.pickle")))
def test_a_pickle_loads_before_the_engine_is_imported(fixture, tmp_path):
    (tmp_path / "large.onnx").write_bytes(large_model())
    code = """import pathlib, pickle, sys
pathlib.PosixPath = type(pathlib.Path())
assert pickle.loads(open(sys.argv[1], "rb").read())"""
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "-c", code, OLD / fixture], check=True, cwd=tmp_path, env=variables
    )


def test_former_modules_have_only_what_pickles_name():
    for module, homes in pickle_names._MOVED.items():
        for name in " ".join(homes.values()).split():
            assert callable(getattr(sys.modules[module], name.partition("=")[0]))
    assert not hasattr(sys.modules["engine.model"], "load")
    with pytest.raises(ImportError):
        importlib.import_module("engine.builder")
