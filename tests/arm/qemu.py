"""Runs segments on an emulated Arm processor, in the Python that `.ci/arm` puts in build/arm.

Tracing and compiling would take many times as long there. So they are done here, into the cache
that both sides share, and `guest.py` loads the code and runs it.
"""

import os
import pickle
import subprocess
from itertools import count
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build/arm"
#: Each has the instructions of its architecture and traps on those of the next.
PROCESSORS = {"neon": "cortex-a53", "dotprod": "neoverse-n1", "i8mm": "max,sve=off,pauth=off"}


def python(architecture, *arguments):
    """Starts the emulated Python, with pipes for its input and output."""
    system, processor = FOLDER / "arm64", PROCESSORS[architecture]
    paths = {"PYTHONPATH": f"{ROOT}:{FOLDER / 'packages'}", "PYTHONPYCACHEPREFIX": ""}
    command = [FOLDER / "qemu", "-L", system, "-cpu", processor, system / "usr/bin/python3", "-S"]
    return subprocess.Popen(
        [*command, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | paths | {"OPENBLAS_NUM_THREADS": "1"},
    )


class Guest:
    def __init__(self, architecture):
        self.architecture, self.calls = architecture, 0
        self._numbers, self._process = count(), None

    def ask(self, *request):
        """A guest that has crashed fails one test, and the next gets another."""
        if self._process is None:
            self._process = python(self.architecture, "-m", "tests.arm.guest", self.architecture)
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise AssertionError(f"the emulated process ended with {self.close()}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def load(self, segment, constants):
        """Stands for `Context.load`."""
        number = next(self._numbers)
        self.ask("load", number, segment, list(constants))

        def program(sizes, operands, poll):
            self.calls += 1
            for operand, after in zip(operands, self.ask("run", number, sizes, list(operands))):
                if operand.flags.writeable:
                    np.copyto(operand, after)

        return program

    def close(self):
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()
            return process.returncode
