"""A cold start leaves numba to another process, and does without one that fails."""

import os
import subprocess
import sys

import pytest

from tests.engine.samples import ROOT

PROGRAM = """
import sys, engine
from devices.cpu.runtime import precompile
from tests.engine.samples import proto
precompile.usable_cores = lambda: 2
if sys.argv[1] == "fails":
    precompile._PROGRAM = "print('{')"
model = engine.load(proto("g (float[N] x) => (float[N] y) { y = Neg(x) }"), device="cpu")
print(model(x=[2])["y"], "numba" in sys.modules, list(precompile._started.values()))
"""


@pytest.mark.parametrize("child", ["works", "fails"])
def test_the_routines_come_from_another_process_or_else_from_this_one(child, tmp_path):
    settings = os.environ | {"ENGINE_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", PROGRAM, child]
    cold, warm = (subprocess.check_output(command, env=settings, cwd=ROOT, text=True) for _ in "12")
    assert (cold, warm) == (f"[-2.] {child == 'fails'} [None]\n", "[-2.] False []\n")
