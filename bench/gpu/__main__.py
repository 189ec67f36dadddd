"""Checks the seam, then times models and allocators. It needs no network, and prints as it goes."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.gpu import allocators, seam
from devices import DeviceError, get_device
from devices.cuda.context import CudaDevice

# What is left of the time limit for stopping workers and printing.
_RESERVE_SECONDS = 20


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument(
        "--emulated", action="store_true", help="tiny models on the emulator; times mean nothing"
    )
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: 8)")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes - _RESERVE_SECONDS
    emulated: bool = arguments.emulated
    os.environ["HF_HUB_OFFLINE"] = os.environ["PYTHONUNBUFFERED"] = "1"
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if emulated:
        from tests import cuda_emulator

        cuda_emulator.install(devices=2)  # type: ignore[no-untyped-call]
        print("EMULATED: this shows that the script runs. No time below says anything of a GPU.")
    try:
        device = get_device("cuda:0")
    except DeviceError as error:
        print(f"{error}\nWith no GPU, --emulated runs a small version.", file=sys.stderr)
        return 2
    assert isinstance(device, CudaDevice)
    print(device.description)
    unfinished: list[str] = []

    def attempt(title: str, work: Callable[[], None]) -> None:
        """A failure is reported and the rest goes on, since time on a GPU is scarce."""
        if time.monotonic() > deadline:
            print(f"SKIPPED {title}: out of time")
            unfinished.append(title)
            return
        try:
            work()
        except Exception:
            print(f"FAILED {title}\n{traceback.format_exc()}")
            unfinished.append(title)

    print("\nThe seam")
    for check in seam.CHECKS + ([] if emulated else seam.CHECKS_WITH_PEERS):
        attempt(check.__name__, partial(seam.report, check, device))
    print("\nAllocators (microseconds to allocate and free a block)")
    attempt("allocators", partial(allocators.compare, device, emulated))

    from bench.gpu import compiled, models, race

    print("\nModels (median milliseconds a call, with inputs and outputs on the GPU)")
    with tempfile.TemporaryDirectory() as folder:
        for name in models.NAMES:
            attempt(name, partial(race.against_eager, name, Path(folder), emulated, deadline))
    print('\ntorch.compile(mode="reduce-overhead")')
    attempt("torch.compile", partial(compiled.race, emulated, deadline))
    print(f"\nNot done: {', '.join(unfinished)}" if unfinished else "\nAll checks passed.")
    return int(bool(unfinished))


if __name__ == "__main__":
    sys.exit(main())
