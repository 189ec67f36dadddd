"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """The processors of this process's affinity, or fewer if a cgroup's quota pays for fewer."""
    return max(1, min([len(_processors()), *_quotas(root)]))


def default_threads(root: Path = _ROOT) -> int:
    """One for each physical core. A second thread on a core would share its vector units."""
    cores: set[object] = set()
    for number in _processors():
        siblings = root / f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list"
        cores.add(siblings.read_text() if siblings.exists() else number)
    return min(len(cores), usable_cores(root))


def _processors() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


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
