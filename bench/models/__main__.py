"""python -m bench.models [MODEL[/CASE] ...]: answers and speed beside ONNX Runtime and OpenVINO.

The ratio is the fastest peer's time over ours. The floor is the least that the model's products
could take at this machine's measured ceiling, the bound is the ceiling that sets it, and the share
is the floor over our time. A model in narrow numbers is judged against its float32 form.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from bench.models import zoo
from bench.models.race import Rules, race
from bench.models.runtimes import RUNTIMES
from bench.models.work import work_of
from devices.cpu import roofline
from devices.device import Ceiling
from engine.tools.trial import in_new_process

_COLUMNS = [*(f"{name} ms" for name in RUNTIMES), "ratio", "floor ms", "  bound", "share"]
_COLUMNS += ["error, allowed", "start s, ours/ORT", "peak MiB, ours/ORT"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(zoo.MODELS), metavar="MODEL[/CASE]")
    parser.add_argument("--zoo", type=Path, default=zoo.FOLDER, help="where the models are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of calls in each round")
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], default="fp32", help="for the engine and OpenVINO"
    )
    arguments = parser.parse_intermixed_args()
    targets = [target.partition("/")[::2] for target in arguments.targets]
    if unknown := [name for name, _ in targets if name not in zoo.MODELS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(zoo.MODELS)}")
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if not find_spec("onnxruntime"):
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

    rules = Rules(arguments.threads, arguments.rounds, arguments.seconds, arguments.precision)
    best = in_new_process(roofline.measure, rules.threads)
    print(f"Threads {rules.threads}, precision {rules.precision}, best of {rules.rounds} rounds\n")
    _print_row("case", _COLUMNS)
    for path in cases:
        name = f"{path.parent.name}/{path.stem}"
        arithmetic = zoo.arithmetic_of(path.parent.name, rules.precision)
        result = race(path, rules)
        best = _higher(best, in_new_process(roofline.measure, rules.threads))
        floor, bound = in_new_process(work_of, path).floor(best, arithmetic)
        ours, theirs = result.last["engine"], result.last["onnxruntime"]
        times = map(result.seconds.get, RUNTIMES)
        cells = ["-" if seconds is None else f"{seconds * 1e3:.4g}" for seconds in times]
        cells += [f"{result.ratio:.2f}", f"{floor * 1e3:.3g}", bound]
        cells.append(f"{floor / result.seconds['engine']:.0%}")
        cells.append(f"{result.error:.1e}/{result.tolerance:.1e}")
        cells.append(f"{ours.first_answer:.1f}/{theirs.first_answer:.1f}")
        cells.append(f"{ours.peak_resident >> 20}/{theirs.peak_resident >> 20}")
        _print_row(name, cells)
        for peer, reason in result.absent.items():
            print(f"{name}: the ratio leaves out {peer}: {reason}", file=sys.stderr, flush=True)
        if not result.error <= result.tolerance:
            faults.append(f"{name} gives a wrong answer")
    rates = ", ".join(f"{kind} {rate / 1e9:.0f} GOP/s" for kind, rate in best.rates.items())
    print(f"\nCeiling: {rates}, {best.bytes_per_second / 1e9:.1f} GB/s")
    for fault in faults:
        print(fault, file=sys.stderr)
    return int(bool(faults))


def _higher(old: Ceiling, new: Ceiling) -> Ceiling:
    """One measured at a slow moment of a shared machine would be too low."""
    rates = {kind: max(rate, new.rates[kind]) for kind, rate in old.rates.items()}
    return Ceiling(rates, max(old.bytes_per_second, new.bytes_per_second))


def _print_row(name: str, cells: list[str]) -> None:
    padded = (cell.rjust(len(heading) + 2) for cell, heading in zip(cells, _COLUMNS))
    print(f"{name:24}{''.join(padded)}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
