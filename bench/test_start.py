"""The time to a first answer with an empty cache, in a new process: pytest bench/test_start.py"""

from functools import partial

import numpy as np
import pytest

from engine.tools.trial import in_new_process, measure, open_engine

MOST_SECONDS = {"minilm": 8, "resnet50": 8, "piper": 30}


@pytest.mark.parametrize("name", MOST_SECONDS)
def test_cold_start(benchmark, cases_of, tmp_path, name):
    case = cases_of(name)[0]
    settings = {"device": "cpu", "cache_dir": tmp_path}
    start = partial(open_engine, str(case.with_name("model.onnx")), settings)
    first_answer = partial(in_new_process, measure, start, dict(np.load(case)), None)
    cold, cached = benchmark.pedantic(first_answer).first_answer, first_answer().first_answer
    benchmark.extra_info |= {"cold": cold, "from the cache": cached}
    print(f"\n{name}: {cold:.2f} s cold, {cached:.2f} s from the cache")
    assert cold < MOST_SECONDS[name]
