"""A project may have a module of its own with the name of one of this one's packages."""

import os
import subprocess
import sys

import pytest

from tests.engine.samples import ROOT


@pytest.mark.parametrize("own", ["memory.py", "devices.py", "memory/__init__.py"])
@pytest.mark.parametrize("first", ["", "import {}; "])
def test_the_message_names_the_file_to_rename(tmp_path, own, first):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text("history = []\n")
    name = own.partition("/")[0]
    command = [sys.executable, "-c", first.format(name.removesuffix(".py")) + "import engine"]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    said = done.stderr.splitlines()[-1]
    assert f"{name} hides Tensor Engine's package" in said and "rename" in said
