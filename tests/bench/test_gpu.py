"""`python -m bench.gpu`, so that it is known to run before a GPU is at hand."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from bench.gpu import seam
from devices import get_device


@pytest.mark.parametrize("check", seam.CHECKS, ids=lambda check: check.__name__)
def test_each_check_of_the_seam(gpu, check):
    check(get_device(gpu))


@pytest.mark.skipif(not find_spec("torch") or not find_spec("transformers"), reason="no PyTorch")
def test_the_small_mode(pytestconfig):
    command = [sys.executable, "-m", "bench.gpu", "--emulated"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.stdout.endswith("All checks passed.\n"), done.stdout + done.stderr
