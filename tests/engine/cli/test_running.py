"""`engine run`, `compile`, `devices` and `cache`, and what all commands share."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import engine
from engine.cli import main, running
from tests import cuda_emulator
from tests.engine.samples import (
    ROOT,
    assert_close,
    counter,
    dense_answer,
    normal,
    proto,
    run_python,
    tokens,
    transformer_answer,
)

X = normal(3, 24)


def test_help_imports_nothing_heavy():
    code = """import sys
from engine.cli import main
try:
    main(["--help"])
finally:
    print(sorted({"numpy", "numba", "onnx", "llvmlite", "devices"} & set(sys.modules)))"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0
    assert "bench allocators" in done.stdout
    assert done.stdout.endswith("[]\n")


@pytest.mark.parametrize(
    "name", ["run", "compile", "inspect", "bench", "bench allocators", "profile", "compare"]
)
def test_each_command_has_help(cli, name):
    out = cli(f"{name} --help").out
    assert f"Usage: engine {name} " in out
    assert "--device" in out and "--json" in out


def test_version_and_misuse(cli):
    assert engine.__version__ in cli("--version").out
    assert "--device" in cli("run dense.onnx --devise cpu", status=2).err
    assert "one --device" in cli("run dense.onnx --threads 1 --threads 2", status=2).err


def test_run_gives_the_right_answer(cli, device):
    feed = tokens(2, 5)
    np.savez("in.npz", **feed)
    result = cli(f"run encoder.onnx --inputs in.npz -o out.npz --device {device}")
    assert "float32[2, 5, 32]" in result.out and f"on {device}" in result.out
    assert result.err == ""
    assert_close(np.load("out.npz")["y"], transformer_answer(feed))


def as_json(encoding, value):
    return lambda path: Path(path).write_bytes(json.dumps(value, indent=1).encode(encoding))


@pytest.mark.parametrize(
    ("argument", "save"),
    [
        ("in.npy", lambda path: np.save(path, X)),
        ("in.npy", lambda path: np.save(path, np.asfortranarray(X))),
        ("in.npy", lambda path: np.save(path, X.astype(">f4"))),
        ("x=in.npy", lambda path: np.save(path, X)),
        ("in.npz", lambda path: np.savez(path, X)),
        ("in.npz", lambda path: np.savez_compressed(path, x=X)),
        ("in.json", as_json("utf-8", {"x": X.tolist()})),
        ("in.JSON", as_json("utf-8-sig", X.tolist())),
        ("x=in.txt", as_json("utf-16", X.tolist())),
    ],
)
def test_inputs_as_people_save_them(cli, argument, save):
    save(argument.removeprefix("x="))
    cli(f"run dense.onnx -i {argument} -o y.npy")
    assert_close(np.load("y.npy"), dense_answer(X))


def test_one_file_for_each_input(cli):
    feed = tokens(1, 4)
    np.save("ids.npy", feed["ids"])
    np.save("other.npy", feed["mask"])
    cli("run encoder.onnx -i ids.npy -i mask=other.npy -o y.json")
    got = np.array(json.loads(Path("y.json").read_text())["y"], np.float32)
    assert_close(got, transformer_answer(feed))
    assert "NAME=other.npy" in cli.error("run encoder.onnx -i other.npy")
    assert "'ids' is given twice" in cli.error("run encoder.onnx -i ids.npy -i ids=other.npy")
    assert "missing input: 'mask'" in cli.error("run encoder.onnx -i ids.npy")


def test_made_up_inputs_are_announced(cli):
    result = cli("run encoder.onnx --shape ids=2x9 --json")
    assert "Made-up inputs: ids int64[2, 9], mask int64[2, 9]" in result.err
    assert json.loads(result.out)["outputs"]["y"]["shape"] == [2, 9, 32]


def test_an_error_says_that_inputs_were_made_up(cli, write_model):
    write_model("g (float[N] x) => (float[N] y) { y = Add(x, w) }", {"w": normal(7)})
    assert "--shape or --inputs" in cli.error("run model.onnx --shape x=3")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent.onnx", "cannot read absent.onnx"),
        ("half.onnx", "half.onnx"),
        ("pointer.onnx", "Git LFS"),
        ("dense.onnx --device tpu", "unknown device 'tpu'"),
        ("dense.onnx --allocator poled", "unknown allocator 'poled'"),
        ("dense.onnx --threads many", "threads"),
        ("dense.onnx --config bad.toml", "did you mean 'threads'"),
        ("dense.onnx --place nothing=cpu", "'nothing' matches no"),
        ("dense.onnx -i absent.npz", "cannot read absent.npz"),
        ("dense.onnx -i half.npz", "cannot read half.npz"),
        ("dense.onnx -i bad.toml", "not .npy, .npz or valid JSON"),
        ("dense.onnx -i objects.npy", "Python objects"),
        ("dense.onnx -i name.npz", "unknown input 'xx'; did you mean 'x'"),
        ("dense.onnx -i dtype.npy", "expected float32[N, 24], got float64[3, 24]"),
        ("dense.onnx --shape x=24", "the rank must be 2"),
        ("dense.onnx --shape x=1x25", "axis 1 must have size 24"),
        ("dense.onnx --shape x=-1x24", "write NAME=1x128"),
        ("dense.onnx --shape y=1", "unknown name 'y'"),
        ("dense.onnx --shape N=99999999999", "too large"),
        ("dense.onnx -o y.csv", ".npz, .npy, .json"),
        ("dense.onnx -o absent/y.npz", "no folder absent"),
        ("encoder.onnx -i far.npz", "out of range"),
    ],
)
def test_bad_input_gets_a_short_error(cli, words, cause):
    np.savez("name.npz", xx=X)
    np.savez("far.npz", ids=[[10**6]], mask=[[1]])
    np.save("dtype.npy", X.astype(np.float64))
    np.save("objects.npy", np.array([{}]))
    Path("half.npz").write_bytes(Path("name.npz").read_bytes()[:200])
    Path("half.onnx").write_bytes(Path("dense.onnx").read_bytes()[:1000])
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    Path("bad.toml").write_text("thread = 2\n")
    assert cause in cli.error(f"run {words}")


def test_a_timeout_stops_a_long_run(cli):
    onnx.save(counter(), "counter.onnx")
    np.savez("in.npz", trips=1 << 60, x=np.zeros(2, np.float32))
    assert "timeout" in cli.error("run counter.onnx -i in.npz --timeout 0.2")


def test_a_bug_is_short_too_unless_its_traceback_is_asked_for(cli, monkeypatch, capsys):
    monkeypatch.setattr(running, "run_once", lambda *_: 1 // 0)
    with pytest.raises(SystemExit, match="1"):
        main(["run", "dense.onnx"])
    assert "error: ZeroDivisionError" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        main(["run", "dense.onnx", "--traceback"])


def test_names_stay_text(cli):
    names = ["file", "../up", "\x1b[2Jred\n[bold]"]
    model = proto("g (float[1] x) => (float[1] a, float[1] b, float[1] c) { a = Neg(x) }")
    model.graph.node.extend(model.graph.node[:1] * 2)
    for node, output, name in zip(model.graph.node, model.graph.output, names):
        node.name = node.output[0] = output.name = name
    onnx.save(model, "model.onnx")
    for words in ("run", "inspect", "inspect --format bytecode", "profile", "compare"):
        assert "\x1b" not in cli(f"{words} model.onnx").out
    assert "\\x1b[2Jred\\n[bold]" in cli("run model.onnx -o y.npz").out
    assert list(np.load("y.npz")) == ["file", "..%2Fup", "%1B%5B2Jred%0A%5Bbold%5D"]
    assert list(cli.json("run model.onnx")["outputs"]) == names


def test_outputs_that_numpy_cannot_name(cli, write_model):
    write_model("""g (bfloat16[2] x, string[1] s) => (bfloat16[2] y, string[1] t, seq(float) q) {
        y = Neg(x)  t = Identity(s)  f = Cast <to = 1> (x)  q = SequenceConstruct(f, f) }""")
    np.savez("in.npz", x=np.array([1.5, np.nan], ml_dtypes.bfloat16), s=["naïve"])
    report = cli.json("run model.onnx -i in.npz -o out.npz")
    assert report["outputs"]["y"]["first"] == [-1.5, None]
    saved = np.load("out.npz")
    assert list(saved) == ["y", "t", "q.0", "q.1"]
    assert (saved["y"][0], saved["t"][0]) == (-1.5, "naïve")
    Path("y.npy").write_text("old")
    assert "use .npz" in cli.error("run model.onnx -i in.npz -o y.npy")
    assert Path("y.npy").read_text() == "old"


def test_compile_fills_the_cache_and_cache_clears_it(cli, tmp_path):
    def command(words):
        code = "from engine.cli import main; main(sys.argv[1:])"
        return json.loads(run_python(code, *words.split(), "--json", cache_dir=tmp_path / "c"))

    first, second = command("compile dense.onnx"), command("compile dense.onnx")
    assert first["compiled"] >= first["kernels"] == 1
    assert second["compiled"] == 0
    stored = set(Path("c").iterdir())
    run_python("engine.load('dense.onnx', threads=2)", cache_dir=tmp_path / "c")
    assert set(Path("c").iterdir()) == stored
    Path("c/mine.txt").write_text("kept")
    used = command("cache")["bytes"]
    assert command("cache clear")["removed_bytes"] == used > 0
    assert [path.name for path in Path("c").rglob("*")] == ["mine.txt"]


@pytest.mark.parametrize("given", ["--shape a=3 --shape b=1", "--inputs feed.json"])
def test_compile_with_inputs_leaves_nothing_for_the_first_call(
    cli, write_model, monkeypatch, given
):
    monkeypatch.setenv("ENGINE_CACHE_DIR", "cache")
    monkeypatch.setenv("ENGINE_COMPILE_AFTER_LOAD", "false")
    write_model("g (float[N] a, float[M] b) => (y) { y = Add(a, b) }")
    Path("feed.json").write_text('{"a": [1, 2], "b": [3]}')
    assert "compile_after_load is off" in cli.error(f"run model.onnx {given}")
    assert 'node "y" (Add) assumed' in cli(f"compile model.onnx {given} -o warm.engine").err
    cli(f"run model.onnx {given}")
    cli("cache clear")
    cli(f"run warm.engine {given}")
    assert "--arch" in cli(f"compile model.onnx {given} --arch avx2", status=2).err


def test_a_compiled_file_runs_without_the_model(cli):
    assert "itself" in cli.error("compile dense.onnx -o dense.onnx")
    assert "Saved to whole.engine" in cli("compile dense.onnx -o whole.engine").out
    cli("compile dense.onnx -o part.engine --late-bound 1000 --constants weights")
    os.remove("dense.onnx")
    np.save("x.npy", X)
    assert "'w'" in cli.error("run part.engine")
    for words in ("whole.engine", "part.engine --constants weights"):
        cli(f"run {words} -i x.npy -o y.npy")
        assert_close(np.load("y.npy"), dense_answer(X))


def test_compiling_for_an_absent_gpu(cli):
    pytest.importorskip("cupy")
    assert "sm_90" in cli.json("compile dense.onnx --device cuda --arch sm_90")["target"]
    assert "not a CUDA architecture" in cli.error("compile dense.onnx --device cuda --arch h100")


def test_devices(cli):
    report = cli.json("devices")
    kinds = {each["name"].partition(":")[0] for each in report["usable"]}
    assert "cpu" in kinds and kinds ^ set(report["unusable"]) == {"cpu", "cuda"}
    with cuda_emulator.install(devices=2):
        rows = [line.split()[:3] for line in cli("devices").out.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["cuda:0", "yes"], ["cuda:1", "yes"], ["cpu", "yes"]]
    assert rows[0][2] == "(auto)"


@pytest.mark.needs("openpty")
def test_a_compile_shows_progress_on_a_terminal(cli, tmp_path):
    ours, theirs = os.openpty()
    settings = {"PYTHONPATH": str(ROOT), "ENGINE_CACHE_DIR": str(tmp_path / "c"), "TERM": "xterm"}
    command = [sys.executable, "-m", "engine.cli", "compile", "dense.onnx", "--json"]
    shown = b""
    with subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.PIPE, stderr=theirs
    ) as process:
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
        assert json.load(process.stdout)["kernels"] == 1
    assert re.search(rb"Compiling (\d+)/\1", shown)
