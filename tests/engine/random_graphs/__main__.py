"""Checks many random graphs, and prints each that fails."""

import argparse
import sys

import onnx

from tests import cuda_emulator
from tests.engine.random_graphs import check_seed, random_case

cli = argparse.ArgumentParser(description=__doc__)
cli.add_argument("count", type=int)
cli.add_argument("--first", type=int, default=0, help="the first seed")
cli.add_argument("--executor", action="append", help="interpreter or vm; both by default")
cli.add_argument("--emulated", action="store_true", help="compile for an emulated GPU")
cli.add_argument("--show", action="store_true", help="print the graph and the whole error")
args = cli.parse_args()
if args.emulated:
    cuda_emulator.install()

failed = 0
for seed in range(args.first, args.first + args.count):
    if args.show:
        proto, runs = random_case(seed)
        print(onnx.printer.to_text(proto))
        print(*({name: x.shape for name, x in feed.items()} for feed, _ in runs), sep="\n")
    try:
        check_seed(seed, args.executor or ("interpreter", "vm"), "cuda" if args.emulated else "cpu")
    except Exception as error:
        if args.show:
            raise
        failed += 1
        print(f"FAIL {seed}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
print(f"{args.count - failed} of {args.count} graphs agree")
sys.exit(bool(failed))
