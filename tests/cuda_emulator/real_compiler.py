"""Puts the source that ran on the emulator through the real NVRTC, which needs no GPU."""

import os
import re
from functools import cache
from pathlib import Path

from devices import DeviceError
from devices.cache import DiskCache
from devices.cuda.seam import Libraries
from devices.cuda.target import OLDEST_ARCH, compiler_options

_libraries = Libraries()


@cache
def architectures():
    """The oldest and the newest that we support, or none if NVRTC is not installed."""
    try:
        _, known = _libraries.compiler()
    except DeviceError:
        return ()
    return f"sm_{OLDEST_ARCH}", f"sm_{max(known)}"


@cache
def compile_log(source, arch):
    options = (*compiler_options(arch), "--ptxas-options=-v", "--disable-warnings")
    logs = DiskCache(Path(os.environ["ENGINE_CACHE_DIR"]))
    key = repr(("NVRTC log", _libraries.compiler(), options, source))
    if (log := logs.get(key)) is None:
        log = _libraries.compile(source, options)[1].encode()
        logs.put(key, log)
    return log.decode()


def check(sources):
    """Fails unless every kernel compiles, with no registers spilled to memory."""
    for source in sources:
        for arch in architectures():
            log = compile_log(source, arch)
            spills = re.findall(r"(\d+) bytes spill", log)
            assert spills and not any(map(int, spills)), f"spills on {arch}:\n{log}"
