"""How many cores this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The cores of this process's affinity, or fewer if a cgroup's quota pays for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *_quotas(root)]))


def _quotas(root: Path) -> list[int]:
    groups = root / "sys/fs/cgroup"
    files = [[groups / "cpu.max"], [groups / f"cpu/cpu.cfs_{n}_us" for n in ("quota", "period")]]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line[4:])
                files += [[groups / folder / "cpu.max"] for folder in (own, *own.parents)]
    quotas = []
    for paths in files:
        with suppress(OSError, ValueError):  # "max" means that there is no quota
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return quotas
