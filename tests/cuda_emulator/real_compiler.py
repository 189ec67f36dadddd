"""Puts the source that ran on the emulator through the real NVRTC, which needs no GPU."""

import os
import re
import sys
from functools import cache
from pathlib import Path

import pytest

from devices.cache import DiskCache
from devices.cuda.seam import Libraries
from devices.cuda.target import OLDEST_ARCH, compiler_options

_libraries = Libraries()
needed = pytest.mark.skipif(sys.platform == "darwin", reason="NVRTC has no build for macOS")


@cache
def architectures():
    """The oldest and the newest that we support. Raises if NVRTC is not installed."""
    _, known = _libraries.compiler()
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
    if sources and sys.platform == "darwin":
        pytest.skip("the kernels ran on the emulator, but NVRTC has no build for macOS")
    for source in sources:
        for arch in architectures():
            log = compile_log(source, arch)
            spills = re.findall(r"(\d+) bytes spill", log)
            assert spills and not any(map(int, spills)), f"spills on {arch}:\n{log}"
