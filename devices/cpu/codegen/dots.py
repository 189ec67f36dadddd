"""Dot products within 32-bit words: one instruction where there is one, and else spelled out."""

from devices.cpu.codegen.builder import BYTE, FLOAT, INT16, INT32, Type, Value
from devices.cpu.codegen.maths import fma

#: By the lanes of a register: the feature, and the names of the instructions for int16 and bytes.
_PAIRS = {
    4: ("sse2", "sse2.pmadd.wd", ""),
    8: ("avx2", "avx2.pmadd.wd", "avx2.pmadd.ub.sw"),
    16: ("avx512bw", "avx512.pmaddw.d.512", "avx512.pmaddubs.w.512"),
}


def of_shorts(a: Value, b: Value, total: Value | None = None) -> Value:
    """Adds the two products of int16 in each word."""
    lanes = a.type.lanes
    feature, name, _ = _PAIRS[lanes]
    if feature in a.fn.features:
        sums = _instruction(name, a.type, *(x.reinterpret(INT16.by(2 * lanes)) for x in (a, b)))
    else:
        low, high = map(Value.__mul__, _fields(a, INT16, "sext"), _fields(b, INT16, "sext"))
        sums = low + high
    return sums if total is None else total + sums


def of_bytes(unsigned: Value, signed: Value, total: Value) -> Value:
    """Adds the four products of bytes in each word. It never saturates."""
    lanes = total.type.lanes
    if {16: "avx512vnni", 8: "avxvnni"}.get(lanes) in total.fn.features:
        return _instruction(f"avx512.vpdpbusd.{32 * lanes}", total.type, total, unsigned, signed)
    products = map(Value.__mul__, _fields(unsigned, BYTE, "zext"), _fields(signed, BYTE, "sext"))
    return sum(products, total)


def of_byte_pairs(unsigned: Value, signed: Value) -> Value:
    """The int16 sums of neighbouring products. They saturate, so the caller keeps them small."""
    lanes, fn = signed.type.lanes, signed.fn
    feature, _, name = _PAIRS[lanes]
    a, b = (x.reinterpret(BYTE.by(4 * lanes)) for x in (unsigned, signed))
    if name and feature in fn.features:
        return _instruction(name, INT16.by(2 * lanes), a, b)
    products = a.convert("zext", INT16) * b.convert("sext", INT16)
    halves = (products.shuffle(products, range(half, 4 * lanes, 2)) for half in (0, 1))
    return fn.intrinsic("sadd.sat", *halves)


def of_small_bytes(unsigned: Value, signed: Value, total: Value) -> Value:
    """`of_bytes` with no VNNI, for pairs that cannot saturate."""
    return widened_pairs(of_byte_pairs(unsigned, signed)) + total


def widened_pairs(shorts: Value) -> Value:
    """The int32 sum of the two int16 in each word."""
    words = INT32.by(shorts.type.lanes // 2)
    return of_shorts(shorts.reinterpret(words), shorts.fn.constant(words, 0x10001))


def of_bfloats(a: Value, b: Value, total: Value) -> Value:
    """Adds the two products of bfloat16 in each word to a float32."""
    lanes = total.type.lanes
    if lanes == 16 and "avx512bf16" in total.fn.features:
        pairs = (x.reinterpret(Type("bfloat", 2 * lanes)) for x in (a, b))
        return _instruction("avx512bf16.dpbf16ps.512", total.type, total, *pairs)
    for x, y in ((a & -0x10000, b & -0x10000), (a << 16, b << 16)):
        total = fma(x.convert("bitcast", FLOAT), y.convert("bitcast", FLOAT), total)
    return total


def _instruction(name: str, type: Type, *operands: Value) -> Value:
    fn = operands[0].fn
    return fn.effect(type, fn.call_text(type, f"llvm.x86.{name}", *operands))


def _fields(words: Value, field: Type, widening: str) -> list[Value]:
    count = 32 // field.bits
    items = words.reinterpret(field.by(count * words.type.lanes))
    return [
        items.shuffle(items, range(n, items.type.lanes, count)).convert(widening, INT32)
        for n in range(count)
    ]
