"""Loads and runs seeded mutations of a small ONNX file, in a worker with capped memory and time.

python -m tests.engine.mutations [COUNT] [FIRST_SEED]
"""

import faulthandler
import random
import subprocess
import sys
import traceback
from collections import Counter

import numpy as np
import onnx

import engine
from tests.engine.samples import ROOT, normal, proto
from tests.systems import limit_memory

MOST_BYTES = 6 << 30  # of address space
MOST_SECONDS = 120  # for one mutation, with its compiling

TEXT = """g (float[N,2,4,4] x, int64[N] ids) => (float[N,3] y, int64[N,1] best, float[N,3] z)
    <int64[2] flat = {0,-1}, int64[1] from = {0}, int64[1] to = {3}, int64[1] one = {1},
     int64 trips = {2}, bool go = {1}> {
    c = Conv <kernel_shape = [3,3], pads = [1,1,1,1], strides = [1,1]> (x, filters)
    p = MaxPool <kernel_shape = [2,2], strides = [2,2]> (c)
    r = Reshape(p, flat)  e = Gather <axis = 0> (table, ids)  j = Concat <axis = 1> (r, e)
    g = Gemm <alpha = 0.5, transB = 1> (j, w)  s = Slice(g, from, to, one)
    y = Softmax <axis = -1> (s)  top, best = TopK(y, one)
    z = Loop(trips, go, y) <body = b (int64 i, bool on, float[N,3] v)
        => (bool still, float[N,3] u) { still = Identity(on)  u = Mul(v, top) }> }"""
WEIGHTS = {"filters": normal(1, 2, 3, 3), "table": normal(3, 2), "w": normal(4, 6)}
FEED = {"x": normal(2, 2, 4, 4), "ids": np.array([2, 0])}
ORIGINAL = proto(TEXT, WEIGHTS).SerializeToString()

NUMBERS = [
    0,
    1,
    2,
    3,
    5,
    7,
    8,
    9,
    16,
    -1,
    -2,
    -5,
    255,
    2**31 - 1,
    -(2**31),
    2**40,
    2**63 - 1,
    -(2**63),
]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def mutate(seed):
    """Even seeds damage bytes. Odd ones change fields, and so always get past the parser."""
    rng = random.Random(seed)
    if seed % 2:
        model = onnx.ModelProto.FromString(ORIGINAL)
        for _ in range(rng.choice([1, 1, 2, 3])):
            _change_field(model, rng)
        return model.SerializeToString()
    data = bytearray(ORIGINAL)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(len(data))
        flipped, other = bytes([data[at] ^ 1 << rng.randrange(8)]), rng.randbytes(1)
        data[at : at + 1] = rng.choice([flipped] * 4 + [other] * 3 + [b"", other + flipped])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.03 else data)


def _fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _fields(inner)


def _change_field(model, rng):
    fields = list(_fields(model))
    names = [name for _, field, value in fields if field.name == "output" for name in value]
    message, field, value = rng.choice(fields)
    is_list = hasattr(value, "extend")
    if is_list and rng.random() < 0.3:
        value.extend([rng.choice(value)]) if rng.random() < 0.5 else value.pop()
    elif field.message_type or rng.random() < 0.05:
        message.ClearField(field.name)
    else:
        old = value[0] if is_list else value
        if isinstance(old, str):
            known = [name for name in names if isinstance(name, str)]
            new = rng.choice(OPERATORS if field.name == "op_type" else ["", "x", "ids", *known])
        elif isinstance(old, bytes):
            new = rng.randbytes(rng.choice([len(old), len(old) // 2]))
        else:
            new = rng.choice(NUMBERS if isinstance(old, int) else [0, -1, np.inf, np.nan])
        try:
            if is_list:
                value[rng.randrange(len(value))] = new
            else:
                setattr(message, field.name, new)
        except ValueError:  # The number does not fit in this field.
            message.ClearField(field.name)


def outcome(data):
    try:
        model = engine.load(data, device="cpu", memory_limit="256MiB")
        model({port.name: FEED.get(port.name, FEED["x"]) for port in model.inputs}, timeout=1)
    except (engine.EngineError, engine.OutOfMemoryError) as error:
        return type(error).__name__
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"FAULT {error!r:.200} at {place.filename}:{place.lineno}"
    return "result"


def work(first, end):
    limit_memory(MOST_BYTES)
    for seed in range(first, end):
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        print(outcome(mutate(seed)), flush=True)
    faulthandler.cancel_dump_traceback_later()


def outcomes(count, first=0):
    """Yields each seed with its outcome. A worker that dies or hangs is replaced."""
    seed, end = first, first + count
    while seed < end:
        code = f"from tests.engine.mutations import work; work({seed}, {end})"
        command = [sys.executable, "-c", code]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as worker:
            for line in worker.stdout:
                yield seed, line.strip()
                seed += 1
        if worker.returncode:
            yield seed, f"FAULT the worker hung or died, with status {worker.returncode}"
            seed += 1


def main(count=10_000, first=0):
    counts = Counter()
    for seed, text in outcomes(count, first):
        counts[text.split()[0]] += 1
        if text.startswith("FAULT"):
            print(f"seed {seed}: {text}", flush=True)
    print(dict(counts))
    return counts["FAULT"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
