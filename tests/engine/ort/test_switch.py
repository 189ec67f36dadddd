"""`import onnxruntime` after the switch. Each test has a process, since it cannot be undone."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import onnx
import pytest

from tests.engine.samples import dense
from tests.systems import WINDOWS

ROOT = Path(__file__).parents[3]
NEEDED = r"engine|devices|memory|numpy|numba|llvmlite|onnx\b|google|ml_dtypes|typing_ext|psutil"
USE = """
import importlib.metadata, importlib.util, pickle, warnings
import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
import engine

warnings.simplefilter("error")
assert importlib.util.find_spec("onnxruntime")
assert ort.InferenceSession is engine.ort.InferenceSession
assert importlib.metadata.version("onnxruntime") == ort.__version__ > "1.17"
assert _pybind_state.get_available_providers() == ort.get_available_providers()
options = ort.SessionOptions()
options.log_severity_level = 3
session, x = ort.InferenceSession("dense.onnx", options), np.ones((2, 24), np.float32)
try:
    session.run(None, {"x": x[0]})
except InvalidArgument as error:
    assert isinstance(error, engine.InputError)
    print("caught")
with warnings.catch_warnings(record=True, action="always") as caught:
    session.set_providers(["CoreMLExecutionProvider"])
assert "Using CPUExecutionProvider" in str(caught[0].message)
warnings.simplefilter("ignore")
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    onnx.save(dense(), "dense.onnx")

    def run(*words, status=0):
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def test_with_onnxruntime_installed_its_tools_still_work(python):
    tools = """
from onnxruntime import quantization
from onnxruntime.capi._pybind_state import quantize_matmul_4bits

class Reader(quantization.CalibrationDataReader):
    feeds = [{"x": x}, {"x": -x}]
    def get_next(self):
        return self.feeds.pop() if self.feeds else None

quantization.quant_pre_process("dense.onnx", "ready.onnx", skip_symbolic_shape=True)
quantization.quantize_static("ready.onnx", "bytes.onnx", Reader())
got, wanted = (s.run(None, {"x": x})[0] for s in (ort.InferenceSession("bytes.onnx"), session))
print(0 < np.abs(got - wanted).max() < 0.1 * np.abs(wanted).max())
"""
    assert python("-m", "engine.ort", "-c", USE + tools) == "caught\nTrue\n"


def test_with_no_onnxruntime_at_all(python, monkeypatch, tmp_path):
    (packages := tmp_path / "packages").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if WINDOWS and re.match(NEEDED, path.name):  # There, a link takes a privilege.
            (shutil.copytree if path.is_dir() else shutil.copy)(path, packages / path.name)
        elif not WINDOWS and not path.name.startswith("onnxruntime"):
            (packages / path.name).symlink_to(path)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{packages}")
    assert "No module named 'onnxruntime'" in python("-S", "-c", "import onnxruntime", status=1)
    types = """
from onnxruntime.transformers.io_binding_helper import TypeHelper
print(TypeHelper.get_io_numpy_type_map(session)["x"] is np.float32)
"""
    start = "import engine.ort; engine.ort.install(); engine.ort.install()"
    assert python("-S", "-c", start + USE + types) == "caught\nTrue\n"


def test_a_script_and_a_module_get_their_arguments_and_spawned_processes_the_switch(python):
    Path("app").mkdir()
    Path("app/beside.py").write_text("from onnxruntime import get_build_info")
    Path("app/program.py").write_text("""
import multiprocessing, sys
import onnxruntime

def about():
    return onnxruntime.get_build_info()[:13]

if __name__ == "__main__":
    if not __package__:
        import beside
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(about(), pool.apply(about), sys.argv[1:])
""")
    for program in ["app/program.py"], ["-m", "app.program"]:
        said = python("-m", "engine.ort", *program, "-m", "a")
        assert said == "Tensor Engine Tensor Engine ['-m', 'a']\n"
    assert "no file absent.py" in python("-m", "engine.ort", "absent.py", status=1)
    assert "usage" in python("-m", "engine.ort", status=2)


def test_installing_too_late_says_so(python):
    late = "import onnxruntime, engine.ort; engine.ort.install()"
    assert "too late" in python("-c", late, status=1)
