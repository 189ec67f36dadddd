"""Writes the worked example into docs/architecture.md: `python -m tests.worked_example`."""

import re

import engine
from devices.kernel.symbolic import substitute
from engine.graph.guards import Samples
from engine.vm.analysis.disassemble import disassemble
from tests.engine.samples import ROOT, normal, proto

PAGE = ROOT / "docs/architecture.md"
MODEL = "g (float[n,64] x) => (float[n,32] y) { p = MatMul(x, w)  r = Relu(p)  y = Softmax(r) }"


def blocks():
    model = proto(MODEL, {"w": normal(64, 32)})
    executable = engine.compile(model, device="cpu", arch="avx2")
    with executable.compiler.reading() as source:
        graph = str(source.trace(Samples()))
    # A kernel's digest changes with the code generator.
    listing = re.sub(r" k[0-9a-f]{8}", "", disassemble(executable.code))
    devices_and_constants, bytecode, kernels = listing.strip().split("\n\n")
    (segment,) = (placed.segment for placed in executable.code.segments)
    sizes = [substitute(size, {segment.symbols[0]: 8}) for size in segment.temps]
    offsets, total = segment.plan.offsets(sizes)
    plan = [f"temp{n}: {segment.temps[n]} bytes, at offset {at}" for n, at in enumerate(offsets)]
    return [
        graph,
        f"{devices_and_constants.splitlines()[-1]}\n{kernels}",
        bytecode,
        "\n".join([*plan, f"workspace: {total} bytes for n = 8"]),
    ]


def page():
    texts = iter(blocks())
    fresh = lambda _: f"```text\n{next(texts)}\n```"  # noqa: E731
    return re.sub(r"```text\n.*?\n```", fresh, PAGE.read_text("utf-8"), flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
