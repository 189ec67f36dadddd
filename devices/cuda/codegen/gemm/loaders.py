"""Writes the two lambdas that bring runs of an operand to the tensor cores.

`fetch` loads a run's words, and `decode` makes chunks of them in a kind of mma.cuh. If memory has
the run as the tensor cores take it, `fetch` may instead start a copy to shared memory.
"""

from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.gemm.fragments import CHUNK_BYTES, Run
from devices.cuda.codegen.halves import DTYPES, stored_bits
from devices.kernel.dtypes import BOOL, F32
from devices.kernel.expr import Expr, index
from devices.kernel.symbolic import Sym

# The most bits of a code that fit in each kind's fraction.
_FRACTION_BITS = {"F16": 10, "BF16": 7}


def items_in_chunk(kind: str) -> int:
    return 8 if kind in DTYPES else 4 if kind == "TF32" else 16


def feed(function: CudaFunction, run: Run, line: Sym, kind: str, may_copy: bool) -> str:
    """Gives the text of a `Feed` of loaders.cuh. `line` counts the rows, or the columns."""
    items = [_as_stored(element, kind) for element in run.elements]
    is_stored = (
        [item for load in run.loads for item in load.items] == items
        and items[0].dtype.itemsize * items_in_chunk(kind) == CHUNK_BYTES
        and all(load.nbytes % 4 == 0 for load in run.loads)
    )
    copies = may_copy and is_stored and len(run.loads) == 1
    fill = run.operand.fill  # Only bytes have one.
    filling = "0" if fill is None else f"0x01010101u * u8({function.value(fill)})"
    fetch, decode = function.name("fetch"), function.name("decode")
    arguments = "idx line, idx run, bool exists"

    def wanted() -> str:
        function.bind(line, "line")
        function.bind(run.counter, "run")
        return f"exists && {function.value(index(run.inside).cast(BOOL))}"

    with function.block(
        f"auto {fetch} = [&](u32* raw, Chunk* to, {arguments}, bool aligned)", "};"
    ):
        condition = wanted()
        if copies:
            element = function.element(items[0].attr, items[0].dims[0])
            function.line(f"copy_chunk(to, &{element}, {condition}, aligned, {filling});")
        else:
            with function.block(f"if ({condition})"):
                run.fetch(function)
    with function.block(f"auto {decode} = [&](const u32* raw, Chunk* made, {arguments})", "};"):
        in_word = items_in_chunk(kind) // 4
        count = 0 if copies else run.length // in_word
        places = [f"made[{n // 4}].at[{n % 4}]" for n in range(count)]
        if places and fill is not None:
            function.line(f"{' = '.join(places)} = {filling};")
        with function.block(f"if ({wanted()})"):
            run.recall(function)
            for n, place in enumerate(places):
                held = run.elements[n * in_word : (n + 1) * in_word]
                word = f"raw[{n}]" if is_stored else _word(function, run, held, kind)
                function.line(f"{place} = {word};")
    words = 0 if copies else max(run.words, 1)
    form = f"{run.length // items_in_chunk(kind)}, {words}"
    sizes = f"{function.dim(line.extent)}, {function.dim(run.counter.extent)}"
    return f"feed<{form}>({sizes}, {run.alignment(function)}, {fetch}, {decode})"


def _as_stored(element: Expr, kind: str) -> Expr:
    """The load of an element that memory has in this kind, or else the element."""
    stored = stored_bits(element)
    return stored[1] if stored and stored[0] == kind else element


def _word(function: CudaFunction, run: Run, elements: list[Expr], kind: str) -> str:
    items = [_as_stored(element, kind) for element in elements]
    if kind in DTYPES and any(item.dtype == F32 for item in items):
        pair = _pair_of_codes(function, run, elements, kind)
        return pair or f"{kind}::pair({', '.join(map(function.value, elements))})"
    words = (f"word_of({function.value(item)})" for item in items)
    return " | ".join(f"{word} << {32 // len(items) * n}" for n, word in enumerate(words))


def _pair_of_codes(function: CudaFunction, run: Run, elements: list[Expr], kind: str) -> str | None:
    """Two codes that share a word, a zero point and a scale are decoded side by side."""
    if any(element.op != "mul" for element in elements):
        return None
    (first, scale), (second, other_scale) = (element.args for element in elements)
    low, high = run.code(first), run.code(second)
    if not low or not high or (low._replace(bit=high.bit), scale) != (high, other_scale):
        return None
    if low.bits > _FRACTION_BITS[kind]:
        return None
    arguments = f"{low.word}, {function.value(low.zero)}, {function.value(scale)}"
    return f"scaled_codes<{kind}, {low.bit}, {high.bit}, {low.bits}>({arguments})"
