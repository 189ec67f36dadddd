"""How many cores this process may use."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """The processors of this process's affinity, or fewer if a cgroup's quota pays for fewer."""
    if sys.platform == "linux":
        return max(1, min([len(os.sched_getaffinity(0)), *_quotas(root)]))
    if sys.platform == "win32":
        import psutil

        # The list is empty for a process whose threads are in several groups of processors.
        return len(psutil.Process().cpu_affinity()) or os.cpu_count() or 1
    return os.cpu_count() or 1


def default_threads(root: Path = _ROOT) -> int:
    """One for each physical core. A second thread on a core would share its vector units."""
    usable = usable_cores(root)
    return min(_physical_cores(root) or usable, usable)


def _physical_cores(root: Path) -> int | None:
    if sys.platform == "linux":
        cores: set[object] = set()
        for number in os.sched_getaffinity(0):
            siblings = root / f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list"
            cores.add(siblings.read_text() if siblings.exists() else number)
        return len(cores)
    if sys.platform == "win32":
        import psutil

        return int(psutil.cpu_count(logical=False) or 0)
    # Level 0 is the performance cores. Every launch would wait for a task on one of the others.
    return sysctl("hw.perflevel0.physicalcpu") or sysctl("hw.physicalcpu")


def sysctl(name: str) -> int | None:
    """One of macOS's integers, or None if this version does not know the name."""
    value = ctypes.c_int32()
    size, none = ctypes.c_size_t(ctypes.sizeof(value)), ctypes.c_size_t(0)
    read = getattr(ctypes.CDLL(None), "sysctlbyname", None)
    if read is None or read(name.encode(), ctypes.pointer(value), ctypes.pointer(size), None, none):
        return None
    return value.value


def _quotas(root: Path) -> Iterator[int]:
    """Those of this process's cgroups and of all that are above them, in versions 1 and 2."""
    groups = {"": Path(), "cpu": Path()}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= {name: Path(path[1:]) for name in groups.keys() & controllers.split(",")}
    old = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    for mount, own, names in (
        ("", groups[""], ["cpu.max"]),
        ("cpu", groups["cpu"], old),
        ("cpu,cpuacct", groups["cpu"], old),
    ):
        top = root / "sys/fs/cgroup" / mount
        # In a container, the mount may start part of the way down the group's path.
        tails = (Path(*own.parts[start:]) for start in range(len(own.parts)))
        below = next((tail for tail in tails if (top / tail).is_dir()), Path())
        for folder in (below, *below.parents):
            with suppress(OSError, ValueError):  # "max" means that there is no quota
                text = " ".join((top / folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
