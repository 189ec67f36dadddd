"""Compiles the runner and the thread pool with numba in a subprocess, while a model is traced."""

import atexit
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from devices.system.cores import usable_cores

_ROUTINES = ("run", "work")
_PROGRAM = f"""
import gc, json, sys
gc.disable()
sys.path[:] = json.loads(sys.argv[1])
from devices.cpu.runtime.export import routine_source
print(json.dumps({{name: routine_source(name) for name in {_ROUTINES}}}), flush=True)
"""

#: By the process that started it, since a fork must not read its parent's.
_started: dict[int, subprocess.Popen[bytes] | None] = {}
_sources: dict[str, str] = {}


def start() -> None:
    """Does nothing where it would not help, or where `sys.executable` is not a Python."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    is_wanted = "numba" not in sys.modules and usable_cores() > 1
    if is_python and is_wanted and not hasattr(sys, "frozen") and os.getpid() not in _started:
        command = [sys.executable, "-P", "-c", _PROGRAM, json.dumps(list(map(str, sys.path)))]
        with suppress(OSError):
            _started[os.getpid()] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            atexit.register(_stop)


def source_of(name: str) -> str:
    """A routine's IR: the other process's, or if there is none or it failed, made here."""
    if name in _ROUTINES and (child := _started.get(os.getpid())) and child.stdout:
        try:
            with suppress(ValueError):
                _sources.update(json.loads(child.stdout.readline()))
        finally:
            _stop()
    if name in _sources:
        return _sources[name]
    from devices.cpu.runtime.export import routine_source

    return routine_source(name)


def _stop() -> None:
    if child := _started.get(os.getpid()):
        _started[os.getpid()] = None
        with child:
            child.kill()
