"""python -m bench.models [MODEL[/CASE] ...]: answers and speed beside ONNX Runtime and OpenVINO.

The ratio is the fastest peer's time over ours. The floor is the least that the model's products
could take at this machine's measured ceiling, and the share is the floor over our time.
"""

import argparse
import sys
from pathlib import Path

from bench.models import ceiling, zoo
from bench.models.race import race
from bench.models.runtimes import RUNTIMES, installed
from engine.cli.trial import in_new_process

_COLUMNS = [*(f"{name} ms" for name in RUNTIMES), "ratio", "floor ms", "share", "error"]
_COLUMNS += ["start s, ours/ORT", "peak MiB, ours/ORT"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(zoo.MODELS), metavar="MODEL[/CASE]")
    parser.add_argument("--zoo", type=Path, default=zoo.FOLDER, help="where the models are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of calls in each round")
    arguments = parser.parse_intermixed_args()
    targets = [target.partition("/")[::2] for target in arguments.targets]
    if unknown := [name for name, _ in targets if name not in zoo.MODELS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(zoo.MODELS)}")
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if "onnxruntime" not in installed():
        parser.error('ONNX Runtime is needed: pip install ".[bench]"')

    faults, cases = [], []
    for name, case in targets:
        try:
            built = in_new_process(zoo.cases_of, name, arguments.zoo)
        except ImportError as error:
            faults.append(f'{name} was not built: {error}; pip install ".[bench,export]"')
            continue
        if case and case not in (stems := [path.stem for path in built]):
            parser.error(f"{name} has no case {case!r}; choose from {', '.join(stems)}")
        cases += [path for path in built if case in ("", path.stem)]

    best = in_new_process(ceiling.measure, arguments.threads)
    rates = f"{best.flops_per_second / 1e9:.0f} GFLOP/s, {best.bytes_per_second / 1e9:.1f} GB/s"
    print(f"Ceiling with threads={arguments.threads}: {rates}\n")
    _print_row("case", _COLUMNS)
    for path in cases:
        name = f"{path.parent.name}/{path.stem}"
        floor = best.floor(*in_new_process(ceiling.work_of, path))
        result = race(path, arguments.threads, arguments.rounds, arguments.seconds)
        ours, theirs = result.last["engine"], result.last["onnxruntime"]
        times = map(result.seconds.get, RUNTIMES)
        cells = ["-" if seconds is None else f"{seconds * 1e3:.4g}" for seconds in times]
        cells += [f"{result.ratio:.2f}", f"{floor * 1e3:.3g}"]
        cells += [f"{floor / result.seconds['engine']:.0%}", f"{result.error:.0e}"]
        cells.append(f"{ours.first_answer:.1f}/{theirs.first_answer:.1f}")
        cells.append(f"{ours.peak_resident >> 20}/{theirs.peak_resident >> 20}")
        _print_row(name, cells)
        faults += [] if result.is_right else [f"{name} gives a wrong answer"]
    for fault in faults:
        print(fault, file=sys.stderr)
    return int(bool(faults))


def _print_row(name: str, cells: list[str]) -> None:
    padded = (cell.rjust(len(heading) + 2) for cell, heading in zip(cells, _COLUMNS))
    print(f"{name:20}{''.join(padded)}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
