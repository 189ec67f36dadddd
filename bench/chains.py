"""Times the compiling of long chains of nodes: `python -m bench.chains [NODES ...]`."""

import sys
import tempfile
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

import engine

#: The nodes that each kind of chain repeats: an operator, its second input and its attributes.
KINDS: dict[str, list[tuple[str, str, dict[str, object]]]] = {
    "elementwise": [("Add", "row", {}), ("Tanh", "", {}), ("Mul", "x", {})],
    "layers": [("MatMul", "square", {}), ("Add", "row", {}), ("Softmax", "", {})],
    "movement": [("Transpose", "", {}), ("Reshape", "shape", {}), ("Gather", "order", {"axis": 1})],
    "views": [("Transpose", "", {}), ("Unsqueeze", "zero", {}), ("Squeeze", "zero", {})],
}


def chain(kind: str, count: int) -> onnx.ModelProto:
    """Takes and gives a `float32[N, 4]` or, for some counts, its transpose."""
    nodes, last = [], "x"
    for n in range(count):
        op, other, attributes = KINDS[kind][n % len(KINDS[kind])]
        inputs = [last, other] if other else [last]
        nodes.append(helper.make_node(op, inputs, [last := f"t{n}"], **attributes))  # type: ignore[arg-type]
    constants = {
        "row": np.arange(4, dtype=np.float32) / 4,
        "square": np.eye(4, dtype=np.float32)[::-1],
        "shape": np.array([-1, 4]),
        "order": np.array([1, 2, 3, 0]),
        "zero": np.array([0]),
    }
    graph = helper.make_graph(
        nodes,
        kind,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", 4])],
        [helper.make_empty_tensor_value_info(last)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def seconds_to_answer(kind: str, count: int) -> float:
    """Processor time from the model's bytes to its first result, with an empty cache."""
    data = chain(kind, count).SerializeToString()
    with tempfile.TemporaryDirectory() as cache:
        start = time.process_time()
        engine.load(data, device="cpu", cache_dir=cache, threads=1)(x=np.ones((3, 4), np.float32))
        return time.process_time() - start


def main(counts: list[int]) -> None:
    seconds_to_answer("elementwise", 1)  # imports, and the runtime's own compiling
    print(f"{'nodes':12}", *(f"{count:9}" for count in counts))
    for kind in KINDS:
        times = (f"{seconds_to_answer(kind, count):7.1f} s" for count in counts)
        print(f"{kind:12}", *times, flush=True)


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [5_000, 50_000])
