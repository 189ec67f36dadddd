"""python -m bench.generation: tokens a second beside llama.cpp and ONNX Runtime GenAI.

Each runtime reads a prompt and then makes 64 tokens greedily, so every step has a new length. A
rate is the best round's, and the ratio is ours over the faster peer's. `llama-bench` is taken from
PATH; it does not sample, which is slightly in its favour.
"""

import argparse
import sys
from pathlib import Path

from bench.generation.runtimes import RUNTIMES, Absent, Lap, batch_rates
from bench.models import zoo
from engine.tools.trial import in_new_process

_MODEL = "smollm2_int4"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.generation", description=__doc__)
    parser.add_argument(
        "folder",
        type=Path,
        nargs="?",
        help=f"from GenAI's builder, with a q4_0.gguf (default: {_MODEL}, which is built)",
    )
    parser.add_argument("--prompts", type=int, nargs="+", default=[128, 2048], help="lengths")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds, *arguments.prompts) < 1:
        parser.error("--prompts, --threads and --rounds must be at least 1")
    if (folder := arguments.folder) is None:
        try:
            folder = in_new_process(zoo.cases_of, _MODEL, zoo.FOLDER)[0].parent
        except ImportError as error:
            parser.error(f'{_MODEL} was not built: {error}; pip install ".[bench,export]"')

    runtimes = dict(RUNTIMES)
    for length in arguments.prompts:
        laps: dict[str, list[Lap]] = {}
        for _ in range(arguments.rounds):
            for name, run in list(runtimes.items()):
                try:
                    lap = in_new_process(run, folder, length, arguments.threads)
                except Absent as reason:
                    print(f"The ratios leave out {name}: {reason}", file=sys.stderr, flush=True)
                    del runtimes[name]
                else:
                    laps.setdefault(name, []).append(lap)
        _report(length, laps)
    rates = [
        in_new_process(batch_rates, folder, arguments.threads) for _ in range(arguments.rounds)
    ]
    one, eight = map(max, zip(*rates))
    print(f"decoding a batch of 8     ratio {eight / one:.2f}  together {eight:.1f}  one {one:.1f}")
    return 0


def _report(length: int, laps: dict[str, list[Lap]]) -> None:
    for phase, title in ("reading", "reading a prompt of"), ("decoding", "decoding after"):
        rates = {name: max(getattr(lap, phase) for lap in each) for name, each in laps.items()}
        peers = [rate for name, rate in rates.items() if name != "engine"]
        ratio = f"{rates['engine'] / max(peers):.2f}" if peers else "-"
        figures = "  ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
        print(f"{f'{title} {length}':25} ratio {ratio}  {figures}")
    peaks = {name: each[-1].peak_resident for name, each in laps.items()}
    figures = "  ".join(f"{name} {peak >> 20}" for name, peak in peaks.items() if peak)
    print(f"{f'peak MiB with {length}':25} {figures}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
