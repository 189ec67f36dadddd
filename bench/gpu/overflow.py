"""What it costs to run a model that does not fit: with one row, and with many."""

from functools import partial
from itertools import pairwise

import numpy as np
from onnx import numpy_helper, parser

import engine
from bench.gpu.decoder import FILE, SEVEN_B, Shape, write
from bench.gpu.timing import Setting, milliseconds
from engine.tools.comparison.differences import difference
from memory.errors import size_text

_SHARES, _TOLERANCE = (1.2, 0.6, 0.25), 3e-2
_SMALL = Shape(2, 256, 256, 2, 64, 4)
#: The layers, width and rows of the dense model.
_DENSE, _SMALL_DENSE = (16, 2048, 512), (24, 128, 64)


def compare(setting: Setting) -> None:
    """Each model at shares of its need, with the CPU for the rest, and against itself whole."""
    shape = _SMALL if setting.emulated else SEVEN_B._replace(layers=4)
    write(folder := setting.folder / "overflowing", shape)
    ids = np.random.default_rng(0).integers(shape.vocabulary, size=(1, shape.tokens))

    def decode(model: engine.Model) -> tuple[np.ndarray, float]:
        stream = model.stream()

        def step(start: int, stop: int) -> np.ndarray:
            stream.rewind(start)
            mask = np.ones_like(ids[:, :stop])
            return np.asarray(stream(input_ids=ids[:, start:stop], attention_mask=mask)["logits"])

        logits = [step(*span) for span in pairwise([0, *range(ids.size // 2, ids.size + 1)])][-1]
        return logits, milliseconds(partial(step, ids.size - 1, ids.size), calls)

    layers, width, rows = _SMALL_DENSE if setting.emulated else _DENSE
    x = np.random.default_rng(1).standard_normal((rows, width), np.float32)

    def multiply(model: engine.Model) -> tuple[np.ndarray, float]:
        return model(x=x)["y"], milliseconds(partial(model, x=x), calls)

    calls = 1 if setting.emulated else None
    cases = {
        "decoder, a token": (
            folder / FILE,
            decode,
            dict.fromkeys(("input_ids", "attention_mask"), ids.shape),
        ),
        f"dense, {rows} rows": (_dense(layers, width), multiply, {"x": x.shape}),
    }
    for title, (source, use, sizes) in cases.items():
        load = partial(engine.load, source, config=setting.config, max_shapes=sizes)
        need = load().executable.compiler.budget.planned["cuda:0"].peak
        wanted = None
        for share in _SHARES:
            budget = int(share * need)
            model = load(overflow=["cpu"], devices={"cuda:0": {"memory_limit": budget}})
            got, time = use(model)
            wanted = got if wanted is None else wanted
            code, peak = model.executable.code, model.memory_stats()["cuda:0"].peak_reserved
            assert code is not None
            sent = sum(len(placed.segment.fetches) for placed in code.segments)
            print(
                f"  {title:20} at {share:4.0%}: {time:9.2f} ms, {size_text(peak)} of "
                f"{size_text(budget)}, {len(code.transfers)} copies, {sent} weights sent"
            )
            assert difference(got, wanted) <= _TOLERANCE, "wrong answers"
            assert peak <= budget, "the budget was passed"
            del model


def _dense(layers: int, width: int) -> bytes:
    body = " ".join(f"p{n} = MatMul(x{n}, w{n})  x{n + 1} = Tanh(p{n})" for n in range(layers))
    model = parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        dense (float[rows,{width}] x) => (float[rows,{width}] y)
        {{ x0 = Identity(x)  {body}  y = Identity(x{layers}) }}"""
    )
    for n in range(layers):
        weights = np.random.default_rng(n).standard_normal((width, width), np.float32) / width**0.5
        model.graph.initializer.append(numpy_helper.from_array(weights, f"w{n}"))
    return bytes(model.SerializeToString())
