"""`python -m bench.models` runs, and would notice a wrong answer."""

import math
import subprocess
import sys

import numpy as np

from bench.models import ceiling, zoo
from bench.models.race import relative_error
from tests.engine.samples import ROOT


def test_the_smallest_model_is_built_and_raced(tmp_path):
    options = ["--zoo", tmp_path, "--rounds", "1", "--seconds", "0", "--threads", "1"]
    command = [sys.executable, "-m", "bench.models", "mlp", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "GFLOP/s" in done.stdout
    name, ours, theirs, _, ratio, floor, *_ = done.stdout.splitlines()[-1].split()
    assert name == "mlp/1" and min(map(float, (ours, theirs, ratio, floor))) > 0


def test_a_models_work_is_that_of_its_products(tmp_path):
    (case,) = zoo.cases_of("mlp", tmp_path)
    weights = 32 * 64 + 64 * 64 + 64 * 8
    flops, nbytes = ceiling.work_of(case)
    assert 2 * weights <= flops < 2.1 * weights and 4 * weights <= nbytes < 8 * weights


def test_a_wrong_answer_has_a_large_error():
    right = np.ones(4, np.float32)
    assert relative_error([right, 1.5 * right], [right, right]) == 0.5
    assert relative_error([right[:3]], [right]) == math.inf
    assert math.isnan(relative_error([right, right * np.nan], [right, right]))
