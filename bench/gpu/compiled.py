"""Times torch.compile. Its compiles would not fit in the time limit one after another, so each
model and precision has a worker process. They compile together, and are then timed one at a time.
"""

import os
import select
import signal
import subprocess
import sys
import time

import torch

from bench.gpu.models import NAMES, Case, caller, place
from bench.gpu.timing import PRECISIONS, batches, milliseconds

_SECONDS_TO_TIME = 4  # For each worker.


def race(emulated: bool, deadline: float) -> None:
    jobs = [(name, precision) for name in NAMES for precision in PRECISIONS]
    workers = {job: _start(*job, emulated) for job in (jobs[:1] if emulated else jobs)}
    missing = []
    try:
        compiled_by = deadline - _SECONDS_TO_TIME * len(workers)
        ready = {job for job, worker in workers.items() if _says_ready(worker, compiled_by)}
        for job in workers.keys() - ready:
            missing.append(" ".join(job))
            _stop(workers.pop(job))
        for job, worker in workers.items():
            times, _ = worker.communicate("\n", timeout=max(deadline - time.monotonic(), 1))
            print(times, end="")
            if worker.returncode:
                missing.append(" ".join(job))
    finally:
        for worker in workers.values():
            _stop(worker)
    if missing:
        raise RuntimeError(f"failed, or did not compile in time: {', '.join(missing)}")


def _start(name: str, precision: str, emulated: bool) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", __name__, name, precision, *["emulated"] * emulated]
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "2"},
        start_new_session=True,  # So that its own compile workers can be stopped with it.
    )


def _says_ready(worker: subprocess.Popen[str], deadline: float) -> bool:
    assert worker.stdout is not None
    readable, _, _ = select.select([worker.stdout], [], [], max(deadline - time.monotonic(), 0))
    return bool(readable) and worker.stdout.readline() == "ready\n"


def _stop(worker: subprocess.Popen[str]) -> None:
    if worker.poll() is None:
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()


def _work(name: str, precision: str, emulated: bool) -> None:
    report, sys.stdout = sys.stdout, sys.stderr  # Whatever PyTorch prints is not an answer.
    case = Case(name, small=emulated)
    place(case, precision, emulated)
    if emulated:
        function = torch.compile(case, backend="eager", dynamic=case.decodes)
    elif case.decodes:  # CUDA graphs would be recorded again for each length.
        function = torch.compile(case, dynamic=True)
    else:
        function = torch.compile(case, mode="reduce-overhead", dynamic=False)
    for batch in batches(emulated):
        call = caller(function, case, batch)
        call(), call()  # A decoder's second call has a cache of its own making.
    print("ready", file=report, flush=True)
    input()
    for batch in batches(emulated):
        median = milliseconds(caller(function, case, batch), case.steps)
        line = f"  {name:10} {precision} batch {batch:2}  compiled {median:8.3f}"
        print(line, file=report, flush=True)


if __name__ == "__main__":
    _work(sys.argv[1], sys.argv[2], emulated=len(sys.argv) > 3)
