"""Single operations beside the peers, on two threads: pytest bench/test_kernels.py -k conv"""

from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from bench.models.cases import floats
from bench.models.race import relative_error
from bench.models.runtimes import RUNTIMES
from bench.models.zoo import from_text

THREADS = 2


@pytest.fixture(params=RUNTIMES)
def timed(request, benchmark, tmp_path):
    """Times a graph's body, given the shapes of its inputs and weights, and checks its answer."""
    if not find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")

    def time(body, inputs, weights, flops=0, denormal=""):
        random = np.random.default_rng(0)
        feed, stored = ({n: floats(random, *s) for n, s in d.items()} for d in (inputs, weights))
        for arrays in (each for each in (feed, stored) if denormal in each):
            arrays[denormal] *= np.float32(1e-39)
        ports = ", ".join(f"float{list(shape)} {name}" for name, shape in inputs.items())
        path = str(tmp_path / "model.onnx")
        onnx.save(from_text(f"g ({ports}) => (float[] y) {{ {body} }}", stored), path)
        wanted = RUNTIMES["onnxruntime"](path, 1, "fp32")(feed)
        run = RUNTIMES[request.param](path, THREADS, "fp32")
        assert relative_error(run(feed), wanted) < 1e-4
        benchmark.group = f"{request.node.originalname[5:]} {request.node.callspec.params['case']}"
        benchmark(run, feed)
        if flops and benchmark.stats:
            benchmark.extra_info["GFLOP/s"] = flops / benchmark.stats["median"] / 1e9

    return time


PRODUCTS = [(1, 768, 3072), (16, 384, 1536), (128, 384, 384), (197, 3072, 768), (1024, 384, 1536)]


@pytest.mark.parametrize("case", PRODUCTS, ids=str)
def test_matmul(timed, case):
    m, k, n = case
    timed("y = Gemm(x, w, b)", {"x": (m, k)}, {"w": (k, n), "b": (n,)}, 2 * m * k * n)


@pytest.mark.parametrize("case", [(12, 128, 32, 128), (1, 512, 512, 512)], ids=str)
def test_matmul_of_two_inputs(timed, case):
    batch, m, k, n = case
    timed("y = MatMul(a, b)", {"a": (batch, m, k), "b": (batch, k, n)}, {}, 2 * batch * m * k * n)


#: The channels in and out, the image's sizes, the window, the stride and the groups.
CONVOLUTIONS = {
    "7x7 stem": (3, 64, (224, 224), 7, 2, 1),
    "3x3 wide": (64, 64, (56, 56), 3, 1, 1),
    "3x3 deep": (512, 512, (7, 7), 3, 1, 1),
    "1x1": (1024, 256, (14, 14), 1, 1, 1),
    "depthwise": (144, 144, (56, 56), 3, 1, 144),
    "1-D": (128, 128, (4096,), 7, 1, 1),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_conv(timed, case):
    """Alone, a convolution also pays for changing its layout, which a network does once."""
    inputs, outputs, sizes, window, stride, groups = CONVOLUTIONS[case]
    rank = len(sizes)
    attributes = f"group = {groups}, strides = {[stride] * rank}, pads = {[window // 2] * 2 * rank}"
    w = (outputs, inputs // groups, *[window] * rank)
    flops = 2 * int(np.prod(w) * np.prod(sizes)) // stride**rank
    body = f"c = Conv <{attributes}> (x, w, b)  y = Relu(c)"
    timed(body, {"x": (1, inputs, *sizes)}, {"w": w, "b": (outputs,)}, flops)


#: The batch, heads, queries, keys and width.
ATTENTION = [
    (1, 12, 128, 128, 32),
    (8, 12, 128, 128, 32),
    (1, 12, 197, 197, 64),
    (1, 12, 1, 1024, 64),
]


@pytest.mark.parametrize("case", ATTENTION, ids=str)
def test_attention(timed, case):
    batch, heads, queries, keys, width = case
    inputs = {"q": (batch, heads, queries, width), "mask": (batch, 1, 1, keys)}
    inputs |= dict.fromkeys("kv", (batch, heads, keys, width))
    body = f"""scale = Constant <value_float = {width**-0.5}> ()
        t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, t)  u = Mul(s, scale)
        m = Add(u, mask)  p = Softmax(m)  y = MatMul(p, v)"""
    timed(body, inputs, {}, 4 * batch * heads * queries * keys * width)


NORMS = {
    "layer": ("y = LayerNormalization(x, g, b)", (1024, 384), 384),
    "rms": (
        """axes = Constant <value_ints = [-1]> ()  s = Mul(x, x)  m = ReduceMean(s, axes)
        r = Sqrt(m)  d = Div(x, r)  y = Mul(d, g)""",
        (128, 4096),
        4096,
    ),
    "instance": ("y = InstanceNormalization(x, g, b)", (1, 64, 128, 128), 64),
    "batch": ("v = Abs(g)  y = BatchNormalization(x, g, b, b, v)", (1, 256, 56, 56), 256),
    "softmax": ("y = Softmax(x)", (64, 50257), 1),
}


@pytest.mark.parametrize("case", NORMS)
def test_norm(timed, case):
    body, shape, channels = NORMS[case]
    timed(body, {"x": shape}, {"g": (channels,), "b": (channels,)})


@pytest.mark.parametrize("case", [f"{op} {name}" for op in ("Gemm", "Conv") for name in "xw"])
def test_denormals(timed, case):
    """The activations `x`, or the weights `w`, are all denormal."""
    operator, denormal = case.split()
    x, w = ((128, 768), (768, 768)) if operator == "Gemm" else ((1, 64, 56, 56), (64, 64, 3, 3))
    body = f"p = {operator}(x, w, b)  y = Relu(p)"
    timed(body, {"x": x}, {"w": w, "b": w[:1]}, denormal=denormal)
