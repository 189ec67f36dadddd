"""Fourier transforms, windows and mel filters.

A transform is a product with a matrix of twiddles. A long one is factored into short ones, or
becomes a convolution if its length is prime, so each length compiles its own variant.
"""

import math

import numpy as np

from devices.kernel.dtypes import F64, Array
from engine import ir
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value

#: The longest transform, whose twiddles are constants of as many elements.
MAX_LENGTH = 1 << 24
#: A transform is one matrix product if its matrix has no more elements than this.
_DIRECT_ELEMENTS = 1 << 18


def _twiddles(exponents: Array, n: int, sign: int) -> Array:
    """`exp(sign * 2j * pi * exponents / n)`, with the parts that are zero exactly so."""
    turns = exponents % n
    roots: Array = np.exp(sign * 2j * np.pi * turns / n)
    return np.where(4 * turns % n == 0, roots.round(), roots)


def _times(x: Value, factors: Array) -> Value:
    """Multiplies by complex constants. The last axis of `x` has one part or two."""
    pair = ir.constant(np.stack([factors.real, factors.imag], -1), x.dtype)
    y = ir.narrow(x, -1, 0, 1) * pair
    if x.shape[-1] == 1:
        return y
    turned = ir.constant(np.stack([-factors.imag, factors.real], -1), x.dtype)
    return y + ir.narrow(x, -1, 1, 1) * turned


def _resized(x: Value, length: Dim) -> Value:
    """Cuts `[rows, samples, parts]` to a length, or pads it with zeros."""
    return ir.pad(x, [0, 0, 0], [0, length - x.shape[1], 0])


def _transform(x: Value, n: int, sign: int, bins: int) -> Value:
    """The first `bins` of the unscaled transform of `[rows, n, 1 or 2]`."""
    rows, parts = x.shape[0], ir.static_size(x.shape[2])
    if n * parts * bins * 2 <= _DIRECT_ELEMENTS:
        roots = _twiddles(np.outer(np.arange(n), np.arange(bins)), n, sign)
        by_part = np.stack([roots, 1j * roots][:parts], 1)
        matrix = np.stack([by_part.real, by_part.imag], -1).reshape(n * parts, bins * 2)
        y = ir.matmul(ir.reshape(x, [rows, n * parts]), ir.constant(matrix, x.dtype))
        return ir.reshape(y, [rows, bins, 2])
    outer = next(factor for factor in range(math.isqrt(n), 0, -1) if n % factor == 0)
    whole = _by_convolution(x, n, sign) if outer == 1 else _by_factors(x, outer, n // outer, sign)
    return ir.narrow(whole, 1, 0, bins)


def _by_factors(x: Value, outer: int, inner: int, sign: int) -> Value:
    """Cooley and Tukey's method: the columns of an `[outer, inner]` grid, and then its rows."""
    rows, n, parts = x.shape

    def along_columns(grid: Value, count: int, width: int) -> Value:
        columns = ir.reshape(ir.transpose(grid, [0, 2, 1, 3]), [rows * width, count, grid.shape[3]])
        return ir.reshape(_transform(columns, count, sign, count), [rows, width, count, 2])

    half = along_columns(ir.reshape(x, [rows, outer, inner, parts]), outer, inner)
    turns = _twiddles(np.outer(np.arange(inner), np.arange(outer)), outer * inner, sign)
    whole = along_columns(_times(half, turns), inner, outer)
    return ir.reshape(ir.transpose(whole, [0, 2, 1, 3]), [rows, n, 2])


def _by_convolution(x: Value, n: int, sign: int) -> Value:
    """Bluestein's method: a circular convolution with a chirp, at a length that factors well."""
    length = 1 << (2 * n - 1).bit_length()
    chirp = _twiddles(np.arange(n) ** 2, 2 * n, sign)
    taps = np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(_resized(_times(x, chirp), length), length, -1, length)
    return _times(_transform(_times(spectrum, np.fft.fft(taps) / length), length, 1, n), chirp)


def _fixed_length(length: Dim) -> int:
    ir.require(length > 0, "the length of a transform must be positive, not ", length)
    n = ir.static_size(length)
    if n > MAX_LENGTH:
        raise ir.unsupported(f"a transform has {n} points, and the limit is {MAX_LENGTH}")
    return n


def _parts(x: Value) -> int:
    parts = ir.static_size(x.shape[-1])
    if x.rank < 2 or parts not in (1, 2):
        raise ir.invalid(f"the last axis must hold real or complex parts, 1 or 2; got {x.type}")
    return parts


def _real_inverse(half: Value, n: int) -> Value:
    """Each bin but the first and the middle also stands for its mirror image."""
    bins = np.arange(n // 2 + 1)
    counts = ir.constant(np.where(2 * bins % n == 0, 1, 2)[:, None], half.dtype)
    spectrum = _resized(_resized(half, len(bins)) * counts, n)
    return ir.narrow(_transform(spectrum, n, 1, n), 2, 0, 1)


@operator("DFT", since=17)
def dft_17(
    x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    parts, axis = _parts(x), ir.axis_of(axis, x.rank)
    if axis == x.rank - 1:
        raise ir.invalid("the last axis holds the parts of a number, and cannot be transformed")
    if onesided and parts != (2 if inverse else 1):
        raise ir.invalid("a one-sided transform takes real input, and its inverse complex input")
    signals = ir.move_axis(ir.widened(x), axis, -2)
    *batch, samples, _ = signals.shape
    default = 2 * (samples - 1) if onesided and inverse else samples
    n = _fixed_length(default if length is None else ir.dims(length)[0])
    rows = ir.reshape(signals, [ir.product(batch), samples, parts])
    if onesided and inverse:
        y = _real_inverse(rows, n)
    else:
        y = _transform(_resized(rows, n), n, 1 if inverse else -1, n // 2 + 1 if onesided else n)
    y = ir.reshape(y / n if inverse else y, [*batch, *y.shape[1:]])
    return ir.move_axis(y, -2, axis).cast(x.dtype)


@operator("DFT", since=20)
def dft(
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    (along,) = [-2] if axis is None else ir.static_ints(axis)
    return dft_17(x, length, axis=along, inverse=inverse, onesided=onesided)


@operator("STFT", since=17)
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if signal.rank == 2:  # PyTorch's exporters leave out the axis of parts
        signal = ir.unsqueeze(signal, [2])
    (batch, samples, _), parts = signal.shape, _parts(signal)
    default = samples if window is None else window.shape[0]
    n = _fixed_length(default if frame_length is None else ir.dims(frame_length)[0])
    (step,) = ir.dims(frame_step)
    ir.require(step > 0, "frame_step must be positive, not ", step)
    ir.require(samples >= n, "the signal has ", samples, " samples, and a frame needs ", n)
    count, wide = (samples - n) // step + 1, ir.widened(signal)
    frames = ir.tabulate([batch, count, n, parts], lambda i: wide[i[0], i[1] * step + i[2], i[3]])
    if window is not None:
        ir.require_same(window.size, n, "the lengths of the window and of a frame")
        frames *= ir.reshape(ir.widened(window), [n, 1])
    bins = n // 2 + 1 if onesided else n
    y = _transform(ir.reshape(frames, [batch * count, n, parts]), n, -1, bins)
    return ir.reshape(y, [batch, count, bins, 2]).cast(signal.dtype)


def _cosine_window(size: Value, terms: list[float], periodic: int, datatype: int) -> Value:
    (n,) = ir.dims(size)

    def at(i: Shape) -> Expr:
        angle = ir.lift(i[0], F64) * (2 * math.pi) / ir.lift(n if periodic else n - 1, F64)
        waves = (ir.cos(angle * k) * term for k, term in enumerate(terms) if k)
        return sum(waves, ir.const(terms[0], F64)).cast(dtype_of(datatype))

    return ir.tabulate([n], at)


@operator("HannWindow", since=17)
def hann_window(size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_window(size, [0.5, -0.5], periodic, output_datatype)


@operator("HammingWindow", since=17)
def hamming_window_17(size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_window(size, [25 / 46, -21 / 46], periodic, output_datatype)


@operator("HammingWindow", since=29)
def hamming_window(
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
) -> Value:
    return _cosine_window(size, [alpha, -beta], periodic, output_datatype)


@operator("BlackmanWindow", since=17)
def blackman_window(size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_window(size, [0.42, -0.5, 0.08], periodic, output_datatype)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bands: Value,
    dft_length: Value,
    sample_rate: Value,
    low_hertz: Value,
    high_hertz: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    (count,), (length,), (rate,) = ir.dims(bands), ir.dims(dft_length), ir.dims(sample_rate)
    ir.require(rate > 0, "sample_rate must be positive, not ", rate)
    # Even steps in mels are even steps in log(1 + hertz / 700).
    low, high = (ir.log1p(ir.reshape(f, []).cast(F64) / 700) for f in (low_hertz, high_hertz))
    hertz = 700 * ir.expm1(low + ir.arange(count + 2, F64) * (high - low) / (count + 2))
    edges = ir.floor(hertz * (length + 1) / rate)

    def at(i: Shape) -> Expr:
        here = ir.lift(i[0], F64)
        left, peak, right = (edges[i[1] + n] for n in range(3))
        slope = ir.where(
            here < peak, (here - left) / (peak - left), (right - here) / (right - peak)
        )
        weight = ir.where(ir.equal(here, peak), 1, ir.maximum(slope, 0))
        return weight.cast(dtype_of(output_datatype))

    return ir.tabulate([length // 2 + 1, count], at)
