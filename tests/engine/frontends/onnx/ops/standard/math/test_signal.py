"""Fourier transforms of lengths that take each method, against NumPy and onnxruntime."""

import numpy as np
import pytest

from engine.errors import ShapeError, UnsupportedError
from tests.engine.frontends.onnx.harness import Interpreted, check, i64, normal, run


def parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


def dft(attributes, length=""):
    return f"g (float[B,N,P] x) => (y) {{ y = DFT<{attributes}>(x{length}) }}"


@pytest.mark.parametrize("n", [1, 12, 1000, 521, 2 * 521], ids=str)
def test_direct_factored_and_prime_lengths(n):
    x = normal(2, n, 2)
    z, real = x[..., 0] + 1j * x[..., 1].astype(float), x[..., :1]
    atol = 1e-5 * n**0.5
    check(dft("inverse=0"), {"x": x}, want=[parts(np.fft.fft(z))], atol=atol)
    check(dft("inverse=1"), {"x": x}, want=[parts(np.fft.ifft(z))])
    check(dft("onesided=1"), {"x": real}, want=[parts(np.fft.rfft(z.real))], atol=atol)


@pytest.mark.parametrize("n", [5, 6, 31, 600])
def test_a_length_pads_or_cuts(n):
    x, weights = normal(2, 9, 2), {"n": i64(n)}
    z = x[..., 0] + 1j * x[..., 1]
    check(dft("inverse=0", ", n"), {"x": x}, weights=weights, want=[parts(np.fft.fft(z, n))])
    want = [parts(np.fft.irfft(z, n))[..., :1]]
    check(dft("inverse=1, onesided=1", ", n"), {"x": x}, weights=weights, want=want)


def test_a_long_transform_is_not_quadratic():
    n = 1 << 15
    model = Interpreted(f"g (float[B,{n},1] x) => (y) {{ y = DFT(x) }}")
    nodes = model.modules[0]["main"].body.walk()
    assert max(x.size for node in nodes for x in node.inputs if x.known) <= 8 * n


def test_a_transform_past_the_limit():
    with pytest.raises(UnsupportedError, match="limit"):
        run(dft("inverse=0", ", n"), {"x": normal(1, 2, 1)}, weights={"n": i64(1 << 40)})


STFT = "g (float[B,N,1] x, int64 step) => (y) { y = STFT(x, step, window) }"


def test_stft_with_any_signal_length_and_step():
    feeds = [{"x": normal(b, n, 1), "step": i64(s)} for b, n, s in [(2, 90, 7), (1, 20, 3)]]
    check(STFT, feeds, weights={"window": normal(20)}, atol=1e-4)


@pytest.mark.parametrize(("n", "step", "cause"), [(19, 1, "a frame needs"), (30, 0, "positive")])
def test_stft_refuses(n, step, cause):
    with pytest.raises(ShapeError, match=cause):
        run(STFT, {"x": normal(1, n, 1), "step": i64(step)}, weights={"window": normal(20)})


@pytest.mark.parametrize("bands", [5, 80])
def test_mel_filters(bands):
    text = "g (int64 bands) => (y) { y = MelWeightMatrix(bands, n, rate, low, high) }"
    weights = {"n": i64(400), "rate": i64(16000), "low": np.float32(20), "high": np.float32(7600)}
    check(text, {"bands": i64(bands)}, weights=weights)
