"""A worker outlives nothing that went wrong in it, and its caller outlives everything."""

import os
import time
from functools import partial

import psutil
import pytest

from engine.tools.worker import Failure, Worker
from tests.systems import WINDOWS, die


@pytest.mark.parametrize(
    ("call", "seconds", "text"),
    [
        ((int, "x"), 60, "invalid literal"),
        ((os._exit, 7), 60, r"the process died \(exit status 7\)"),
        ((die,), 60, r"the process died \(" + ("exit status 15" if WINDOWS else "Killed")),
        ((time.sleep, 600), 0.01, "it had not finished after 0 s"),
    ],
)
def test_a_failure_gets_a_new_process(call, seconds, text, tmp_path):
    with Worker(partial(os.chdir, tmp_path)) as worker:
        first = worker.call(os.getpid, seconds=60)
        assert worker.call(os.getpid, seconds=60) == first != os.getpid()
        with pytest.raises(Failure, match=text):
            worker.call(*call, seconds=seconds)
        assert os.path.samefile(worker.call(os.getcwd, seconds=60), tmp_path)
        second = worker.call(os.getpid, seconds=60)
    for pid in (first, second):
        assert not psutil.pid_exists(pid)


def test_a_setup_that_dies():
    with Worker(partial(os._exit, 3)) as worker, pytest.raises(Failure, match="exit status 3"):
        worker.call(os.getpid, seconds=60)
