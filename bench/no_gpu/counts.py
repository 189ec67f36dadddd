"""Runs models on the emulated GPU, and counts what they ask of it. No figure here is a time.

The error is against ONNX Runtime on the model's float32 form. Beside it, for a model in narrow
numbers, is ONNX Runtime's own.
"""

import argparse

import numpy as np

from bench.models.cases import exact_of
from bench.models.race import relative_error
from bench.no_gpu.options import parse
from engine.tools.peer import open_onnxruntime
from tests.cuda_emulator.measuring import measure

_DEFAULT = ["minilm/1x128", "minilm_fp16/1x128", "minilm_int8", "resnet50", "resnet50:fp16"]
_DEFAULT += ["resnet50_int8", "vit", "vit:fp16", "smollm2_int4/decode128"]
_COLUMNS = ("launches", "cuBLASLt", "MB moved", "tensor cores", "held/file", "  error", "  ORT's")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.no_gpu.counts", description=__doc__)
    parser.add_argument("--arch", type=int, default=90, help="such as 75 (default: 90)")
    arguments, targets = parse(parser, _DEFAULT)
    print(f"{'EMULATED':32}", *_COLUMNS, sep="  ")
    for target in targets:
        path, exact = target.path, exact_of(target.path)
        file_bytes = sum(each.stat().st_size for each in path.parent.glob("model.onnx*"))
        for case in target.cases:
            feed = dict(np.load(case))
            got = measure(path, feed, arguments.arch, precision=target.precision)
            wanted = theirs = open_onnxruntime(str(path), 1)(feed)
            if exact.exists():
                wanted = open_onnxruntime(str(exact), 1)(feed)
            cells = [str(got.counts["launches"]), str(got.counts["gemms"])]
            cells += [f"{got.counts['bytes_moved'] / 1e6:.1f}", f"{got.tensor_share:.1%}"]
            cells += [f"{got.held / file_bytes:.3f}", f"{relative_error(got.outputs, wanted):.1e}"]
            cells += [f"{relative_error(theirs, wanted):.1e}" if exact.exists() else "-"]
            padded = (cell.rjust(len(heading)) for cell, heading in zip(cells, _COLUMNS))
            name = f"{target.name}/{case.stem}:{target.precision}"
            print(f"{name:32}", *padded, sep="  ", flush=True)


if __name__ == "__main__":
    main()
