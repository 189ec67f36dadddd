"""What was loaded stays what was loaded, and what is private stays private."""

import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import engine
from devices.cache import DiskCache
from engine.files import mapped
from memory import Trace
from tests.engine.samples import proto, run_python

#: Its weights pass the size from which a file is mapped.
WIDTH = 600
ONES = np.ones((1, WIDTH), np.float32)


def product(weight, width=WIDTH):
    """Makes `width * weight` of ones. An input of another rank needs another variant."""
    model = proto(
        "g (float x) => (y) { y = MatMul(x, w) }", {"w": np.full((width,) * 2, weight, "f")}
    )
    model.graph.input[0].type.tensor_type.ClearField("shape")
    return model


def answer(model, x=ONES):
    return model(x=x)["y"].flat[0]


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    """Files count as old at once, as a real model's do."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINE_DEVICE", "cpu")
    monkeypatch.setattr(mapped, "SETTLED_NS", -(10**9))


def write(name, weight):
    """Gives the path of the file that has the weights, and the arguments that load it."""
    if name in ("inline", "external"):
        onnx.save(product(weight), "m.onnx", save_as_external_data=name == "external", location="w")
        return Path("m.onnx" if name == "inline" else "w"), {"model": "m.onnx"}
    model = engine.load(product(weight))
    answer(model)
    if name == "constants":
        model.executable.save("m.engine", late_bound=0, constants="w")
        return Path("w"), {"model": "m.engine", "constants": "w"}
    model.executable.save("m.engine", portable=name == "portable")
    return Path("m.engine"), {"model": "m.engine"}


def overwrite(path, data):
    """In place, and with its times put back, as `cp -p` leaves a file."""
    status = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


KINDS = ["inline", "external", "saved", "portable", "constants"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", ["copied over", "truncated"])
@pytest.mark.parametrize("cache_limit", [0, "1GB"])
def test_a_changed_file_gives_the_old_answers_or_an_error(kind, change, cache_limit):
    path, _ = write(kind, 2)
    other = path.read_bytes()
    path.unlink()
    path, arguments = write(kind, 1)
    model = engine.load(
        **arguments, cache_limit=cache_limit, cache_dir=(cache_limit and "c") or "none"
    )
    assert answer(model) == WIDTH
    overwrite(path, other if change == "copied over" else b"")
    assert answer(model) == WIDTH
    for needs_the_file in (
        lambda: answer(model, ONES[None]),
        lambda: model.executable.save("again.engine"),
        lambda: pickle.dumps(model),
    ):
        with pytest.raises(engine.ModelError, match="has changed since it was loaded"):
            needs_the_file()
    assert answer(model) == WIDTH


@pytest.mark.parametrize("kind", ["inline", "external", "portable", "constants"])
def test_a_file_that_is_truncated_in_the_middle_of_a_compile_kills_nothing(kind):
    path, arguments = write(kind, 3)
    code = f"""
    from engine.lowering import compiler
    lower = compiler.compile_module
    compiler.compile_module = lambda *a, **k: open({path.name!r}, "wb").close() or lower(*a, **k)
    model = engine.load(**{arguments!r}, weights="int8")
    print(round(model(x=np.ones((1, {WIDTH}), "f"))["y"][0, 0]), len(open({path.name!r}).read()))"""
    assert run_python(code, cache_dir="c") == f"{3 * WIDTH} 0"


@pytest.mark.parametrize("folder", [".", "/dev/shm"])
def test_a_new_load_sees_every_write_through_a_mapping(folder):
    with tempfile.TemporaryDirectory(dir=folder if os.path.isdir(folder) else ".") as made:
        (path := Path(made, "m.onnx")).write_bytes(data := product(5).SerializeToString())
        start = data.find(np.float32([5] * 8).tobytes())
        weights = np.memmap(path, np.float32, "r+", start, WIDTH * WIDTH)
        for weight in 6, 7, 8:
            weights[:] = weight
            assert answer(engine.load(path)) == weight * WIDTH
        del weights


def test_an_untouched_file_is_hashed_once_where_timestamps_can_be_trusted(monkeypatch):
    path, _ = write("inline", 1)
    hashed, plain_hash = [], mapped.MappedFile.hash
    monkeypatch.setattr(mapped.MappedFile, "hash", lambda *a: hashed.append(1) or plain_hash(*a))
    for is_trusted, count in (False, 4), (True, 1):
        monkeypatch.setattr(mapped, "timestamps_every_write", lambda _, known=is_trusted: known)
        hashed.clear()
        for _ in range(2):
            (file := mapped.MappedFile(path)).digest(DiskCache(Path("c")))
            assert file.array().tobytes() == path.read_bytes()
        assert len(hashed) == count


def test_a_damaged_saved_file_is_refused_although_the_cache_has_its_weights():
    path, _ = write("saved", 0.1)  # Not a float16, so it is packed as it is.
    assert answer(engine.load(path)) == pytest.approx(WIDTH / 10, 1e-4)
    data = path.read_bytes().replace(np.float32([0.1] * 8).tobytes(), bytes(32))
    path.unlink()
    path.write_bytes(data)
    with pytest.raises(engine.ModelError, match="damaged"):
        answer(engine.load(path))


def test_a_builders_constants_do_not_follow_later_writes():
    builder, arrays = engine.Builder(), [np.ones(WIDTH, np.float32) for _ in range(16)]

    @builder.function(builder.tensor("float32", WIDTH))
    def main(x):
        return {"y": sum((x * builder.constant(array) for array in arrays), x)}

    module = builder.module()
    models = [engine.load(module), engine.load(module, executor="interpreter")]
    for array in arrays:
        array.fill(0)
    assert [answer(model, ONES[0]) for model in models] == [17, 17]


@pytest.fixture
def open_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.needs("getuid")
@pytest.mark.parametrize("width", [20, WIDTH])
def test_nobody_else_can_read_the_cache(open_umask, width):
    Path("c").mkdir()
    answer(engine.load(product(1, width), cache_dir="c"), ONES[:, :width])
    assert {file.stat().st_mode & 0o777 for file in Path("c").iterdir()} == {0o600}


@pytest.mark.needs("getuid")
def test_what_another_user_put_in_the_cache_is_ignored(monkeypatch):
    (cache := DiskCache(Path("c"))).put("code", b"run me")
    with cache.writing("weights") as file:
        file.write(b"use me")
    assert cache.get("code") and cache.path("weights")
    if os.geteuid() == 0:
        for file in Path("c").iterdir():
            shutil.chown(file, 12345)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert (cache.get("code"), cache.path("weights")) == (None, None)


@pytest.mark.needs("getuid")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, None])
def test_saving_keeps_a_files_mode(open_umask, mode):
    paths = [Path(name) for name in ("m.engine", "w", "trace.json")]
    for path in paths if mode else ():
        path.touch()
        path.chmod(mode)
    engine.compile(product(1)).save(paths[0], late_bound=0, constants=paths[1])
    Trace((1, -1)).save(paths[2])
    assert {path.stat().st_mode & 0o777 for path in paths} == {mode or 0o644}
