"""Saved executables: whole, checked, and good on another CPU or release."""

import json
import os
import pickle
import random
import struct
from pathlib import Path

import numpy as np
import pytest

import engine
from engine.files.mapped import MappedFile
from engine.files.writing import replacing
from engine.storage import saved
from engine.storage.container import Container, write_container
from tests.engine.samples import (
    assert_close,
    counter,
    dense,
    dense_answer,
    dense_weights,
    normal,
    proto,
    run_python,
    tokens,
    transformer,
    transformer_answer,
)
from tests.systems import KILLED, is_within, mapped_files

HERE = Path(__file__).parent
X = normal(3, 24)


def compile(model, **settings):
    return engine.compile(model, device="cpu", **settings)


def load(model, **settings):
    return engine.load(model, device="cpu", trust_machine_code=True, **settings)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.engine"


def rewrite(path, change):
    """Changes a file's sections, and gives it right checksums again."""
    container = Container(MappedFile(path.read_bytes()))
    sections = {name: container.read(name) for name in container.table}
    change(sections)
    with path.open("wb") as file:
        write_container(file, sections.items())


def test_a_saved_model_runs_on_each_device(path, device):
    engine.compile(dense(), device=device).save(path)
    for origin in path, path.read_bytes():
        model = engine.load(origin, device=device, trust_machine_code=origin is not path)
        assert_close(model(x=X)["y"], dense_answer(X))


def test_a_file_runs_on_a_device_that_it_was_not_compiled_for(path, gpu):
    engine.compile(dense(), device=gpu).save(path)
    assert_close(load(path)(x=X)["y"], dense_answer(X))
    compile(dense()).save(path)
    assert_close(engine.load(path, device=gpu)(x=X)["y"], dense_answer(X))


def test_a_new_process_with_an_empty_cache_compiles_nothing(path, tmp_path):
    (tmp_path / "model.onnx").write_bytes(transformer())
    compile(tmp_path / "model.onnx").save(path)
    (tmp_path / "model.onnx").unlink()
    np.savez(tmp_path / "feed.npz", **tokens(2, 9))
    code = """
        import devices
        y = engine.load(sys.argv[1])(dict(np.load(sys.argv[2])))["y"]
        np.save(sys.argv[3], y)
        print(devices.counters["compiles"], "onnx" in sys.modules)"""
    files = path, tmp_path / "feed.npz", tmp_path / "y.npy"
    assert run_python(code, *files, cache_dir=tmp_path / "empty") == "0 False"
    assert_close(np.load(tmp_path / "y.npy"), transformer_answer(tokens(2, 9)))


def test_weights_are_mapped_from_the_cache_which_processes_share(path, tmp_path):
    compile(transformer()).save(path)
    model = load(path, cache_dir=tmp_path / "cache")
    table = max((constant.array for constant in model.executable.code.constants), key=np.size)
    start, end, _ = next(each for each in mapped_files() if is_within(tmp_path / "cache", each[2]))
    assert start <= table.ctypes.data < end and table.ctypes.data % 64 == 0


@pytest.mark.parametrize("arch", ["avx512", "neon"])
def test_code_for_another_cpu_is_built_again(path, arch):
    executable = compile(transformer(), arch=arch)
    assert executable.compiler.key != compile(transformer()).compiler.key
    executable.save(path)
    assert_close(load(path)(tokens(2, 9))["y"], transformer_answer(tokens(2, 9)))


def test_code_of_another_release_is_never_read(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("engine.runtime.compilation.compiler.release", lambda: "another")
        compile(dense()).save(path)
    rewrite(path, lambda sections: sections.update({"code/0": b"in another format"}))
    assert_close(load(path)(x=X)["y"], dense_answer(X))


@pytest.mark.parametrize(("name", "side"), [("onnx_v1", None), ("late_v1", "late_v1.constants")])
def test_version_1_of_an_onnx_model_opens(name, side):
    model = load(HERE / f"{name}.engine", constants=side and HERE / side)
    assert [str(port) for port in model.inputs] == ["float32[N, 20]"]
    x = np.arange(20, dtype=np.float32)[None]
    assert model(x=x)["y"].tolist() == (2 * x + 1).tolist()


def test_version_1_of_a_module_opens():
    """It has recursion, a closure, a data type and a product. Never write these files again."""
    model = load(HERE / "module_v1.engine")
    assert model(n=3, x=[1, -2])["y"].tolist() == [[32, 5]]


def test_version_1_of_products_opens():
    x = np.arange(200, dtype="f4").reshape(1, 8, 5, 5) % 7
    w = np.arange(4 * 8 * 9).reshape(4, 8, 3, 3) % 5 - 2
    padded = np.pad(x[0], [(0, 0), (1, 1), (1, 1)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    wanted = np.einsum("kyxab,nkab->nyx", patches, w) @ np.arange(6).reshape(3, 2)
    assert load(HERE / "products_v1.engine").run({"x": x})[0].tolist() == [wanted.tolist()]


@pytest.mark.parametrize("again", [None, "save", "pickle"])
def test_version_2_of_formatted_weights_opens_and_is_not_widened(path, again):
    model = load(HERE / "formats_v2.engine")
    if again == "save":
        model.executable.save(path)
        model = load(path)
    elif again == "pickle":
        model = pickle.loads(pickle.dumps(model))
    assert model.config.weights == "int8"
    packed = (np.arange(96 * 32) * 7 % 256).reshape(96, 32)
    codes = np.stack([packed % 16, packed // 16], -1).reshape(96, 64) - 8
    weights = codes * (np.arange(96 * 2) % 5 + 1).reshape(96, 2).repeat(32, 1)
    assert model(x=np.eye(64, dtype="f4"))["y"].tolist() == weights.T.tolist()
    assert sum(each.nbytes for each in model.executable.metadata.constants) < weights.size


@pytest.mark.parametrize("version", [2, 3])
def test_a_checkpoint_opens(version):
    """Version 2 holds it as ONNX, and version 3 as its config."""
    stream = load(HERE / f"checkpoint_v{version}.engine").stream()
    stream(input_ids=[[5, 7]], attention_mask=[[1, 1]])
    logits = stream(input_ids=[[9]], attention_mask=[[1, 1, 1]])["logits"]
    assert logits[0, 0, :3] == pytest.approx([1.0042492, 2.5659826, -1.3732138], abs=1e-4)


def test_a_quantised_checkpoint_opens():
    """It has every field of `BlockQuant`, and every array that may go with a matrix."""
    model = engine.load(HERE / "quantised_v3.engine", executor="interpreter")
    logits = model.stream()(input_ids=[[5, 7, 1]], attention_mask=[[1, 1, 1]])["logits"]
    assert logits[0, -1, :3] == pytest.approx([0.469314, 1.512217, -0.604711], abs=1e-4)


def test_a_module_with_late_bound_constants(path):
    builder = engine.Builder()
    w = builder.constant(normal(24, 24), name="w")

    @builder.function(builder.tensor("float32", "n", 24))
    def main(x):
        return {"y": builder.op("MatMul", x, w)}

    compile(builder.module()).save(path, late_bound=0)
    assert_close(load(path, constants={"w": np.eye(24, dtype=np.float32)})(x=X)["y"], X)


def test_a_saved_model_still_compiles_new_variants(path):
    compile(proto("g (float[] x) => (float[] y) { y = Add(x, b) }", {"b": normal(400)})).save(path)
    model = load(path)
    for x in normal(400), normal(2, 400):
        assert_close(model(x=x)["y"], x + normal(400))


def test_a_file_can_be_saved_again_over_itself(path):
    compile(transformer()).save(path)
    model = load(path)
    model.executable.save(path)
    for again in model, load(path):
        assert_close(again(tokens(1, 4))["y"], transformer_answer(tokens(1, 4)))


def test_control_flow_and_host_functions_are_saved(path):
    compile(counter()).save(path)
    assert load(path)(trips=3, x=[0, 1])["y"].tolist() == [3, 4]
    text = 'g (string[N] x) => (string[N] y) <string[1] s = {"é"}> { y = StringConcat(x, s) }'
    compile(proto(text)).save(path)
    assert load(path)(x=["caf"])["y"].tolist() == ["café"]


def test_a_file_keeps_its_options_unless_others_are_given(path, monkeypatch):
    compile(dense(), plan_memory=False).save(path)
    assert not load(path).config.plan_memory
    assert load(path, plan_memory=True).config.plan_memory
    monkeypatch.setenv("ENGINE_PLAN_MEMORY", "true")
    assert load(path).config.plan_memory


def test_seeded_truncations_and_flips_are_refused_or_harmless(path):
    compile(dense()).save(path)
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for length in [*range(80), *rng.sample(range(len(whole)), 200)]:
        with pytest.raises(engine.ModelError):
            load(whole[:length])
    for position in [*range(64), *rng.sample(range(len(whole)), 300)]:
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.randrange(8)
        try:
            assert_close(load(damaged)(x=X)["y"], dense_answer(X))
        except engine.ModelError:
            refused += 1
    assert refused > 200


def test_a_newer_version_is_refused(path):
    compile(dense()).save(path)
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, 8, 4)
    with pytest.raises(engine.ModelError, match=r"format version 4.*needs a newer Tensor Engine"):
        load(data)


def test_bytecode_is_verified_before_it_runs(path):
    compile(dense()).save(path)

    def drop_registers(sections):
        arrays, _, text = sections["code/0"].partition(b"\n")
        document = json.loads(text)
        row = next(row for row in document["rows"] if row[0].endswith(":FunctionCode"))
        row[1 + document["records"][row[0]].index("registers")] = 2
        sections["code/0"] = arrays + b"\n" + json.dumps(document).encode()

    rewrite(path, drop_registers)
    with pytest.raises(engine.ModelError, match="the bytecode is not valid"):
        load(path)


@pytest.mark.parametrize("section", ["manifest", "description", "machine code", "code/0"])
@pytest.mark.parametrize("contents", [b"\xff", b"[]", b'[]\n{"records":{},"rows":[["tuple",2]]}'])
def test_a_section_that_makes_no_sense_is_refused(path, section, contents):
    compile(dense()).save(path)
    rewrite(path, lambda sections: sections.update({section: contents}))
    with pytest.raises(engine.ModelError):
        load(path)


def test_a_killed_save_leaves_the_old_file_whole(path, tmp_path):
    compile(dense()).save(path)
    compile(dense(seed=1)).save(tmp_path / "new.engine")
    old = path.read_bytes()
    code = """
        from tests.systems import die
        executable = engine.compile(sys.argv[1])
        def write_half(file, sections):
            file.write(bytes(100)), file.flush(), die()
        engine.storage.saved.write_container = write_half
        executable.save(sys.argv[2])"""
    run_python(code, tmp_path / "new.engine", path, status=KILLED)
    assert path.read_bytes() == old
    assert list(path.parent.glob(".*.partial"))
    with replacing(path.with_name("slow")):  # Its writer is alive, so the save must spare it.
        compile(dense()).save(path)
    assert not list(path.parent.glob(".*.partial"))


def test_a_failed_save_leaves_nothing_behind(path, monkeypatch):
    executable = compile(dense())
    with pytest.raises(engine.ModelError, match=r"cannot write .*No such file"):
        executable.save(path / "inner.engine")
    with pytest.raises(engine.ModelError, match="not a regular file"):
        executable.save(path.parent)
    path.write_bytes(b"old")

    def fill_the_disk(file, sections):
        file.write(b"half")
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(saved, "write_container", fill_the_disk)
    with pytest.raises(engine.ModelError, match="No space left"):
        executable.save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_late_bound_constants_in_a_side_file(path, tmp_path):
    side = tmp_path / "model.constants"
    compile(transformer()).save(path, late_bound=100_000, constants=side)
    assert path.stat().st_size < side.stat().st_size / 2
    model = load(path, constants=side)
    assert_close(model(tokens(2, 3))["y"], transformer_answer(tokens(2, 3)))
    with pytest.raises(engine.ModelError, match=r"needs constants=.*'table' \(float32\[9000, 32\]"):
        load(path)
    with pytest.raises(engine.ModelError, match="holds constants, not a program"):
        load(side)
    with pytest.raises(engine.ModelError, match="is not a file of constants"):
        load(path, constants=path)
    data = bytearray(side.read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "damaged").write_bytes(data)
    with pytest.raises(engine.ModelError, match="fails its checksum"):
        load(path, constants=tmp_path / "damaged")


def test_late_bound_constants_given_at_load(path):
    compile(dense()).save(path, late_bound=2000)
    w, b = dense_weights().values()
    for scale in 1, 2:
        given = scale * w
        model = load(path, constants={"w": given})
        given[...] = 0
        assert_close(model(x=X)["y"], np.maximum(X @ (scale * w) + b, 0))


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({}, "needs constants="),
        ({"ww": normal(24, 24)}, "unknown late-bound constant 'ww'; did you mean 'w'"),
        ({"w": normal(24, 23)}, r"'w': expected float32\[24, 24\], got float32\[24, 23\]"),
        ({"w": np.zeros((24, 24))}, "got float64"),
        ({"w": [[1], [1, 2]]}, "'w'"),
    ],
)
def test_a_wrong_late_bound_constant(path, constants, message):
    compile(dense()).save(path, late_bound=2000)
    with pytest.raises(engine.ModelError, match=message):
        load(path, constants=constants)
