"""Small models for the tests of the public interface, and a way to run code in a new process."""

import os
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser

ROOT = Path(__file__).parents[2]
WIDTH, VOCABULARY = 32, 9000


def proto(text, weights=None, opset=21):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>{text}')
    for name, array in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def dense_weights(width=24, seed=0):
    return {"w": normal(width, width, seed=seed), "b": normal(width, seed=seed)}


def dense(width=24, seed=0):
    """`y` is `dense_answer(x)`."""
    text = f"""dense (float[N,{width}] x) => (float[N,{width}] y) {{
        p = MatMul(x, w)  s = Add(p, b)  y = Relu(s) }}"""
    return proto(text, dense_weights(width, seed))


def dense_answer(x, seed=0):
    weights = dense_weights(x.shape[1], seed)
    return np.maximum(x @ weights["w"] + weights["b"], 0)


def counter(through="u = Identity(v)"):
    """Adds 1 to `x`, `trips` times."""
    text = """counter (int64 trips, float[2] x) => (float[2] y)
        <bool go = {1}, float one = {1}> {
        y = Loop(trips, go, x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
            d = Identity(c)  THROUGH  w = Add(u, one) }> }"""
    return proto(text.replace("THROUGH", through))


@cache
def transformer():
    """One encoder layer, as a file's bytes. Its table is large enough to be mapped."""
    weights = {"table": normal(VOCABULARY, WIDTH), "scale": normal(WIDTH), "shift": normal(WIDTH)}
    weights |= {f"w{n}": normal(WIDTH, WIDTH, seed=n) / 6 for n in range(5)}
    text = """transformer (int64[batch,length] ids, int64[batch,length] mask)
        => (float[batch,length,32] y)
        <int64[4] split = {0,0,2,16}, int64[3] join = {0,0,32}, int64[2] axes = {1,2},
         float one = {1}, float low = {-10000}> {
        e = Gather(table, ids)  x = LayerNormalization(e, scale, shift)
        m = Cast <to = 1> (mask)  u = Unsqueeze(m, axes)  off = Sub(one, u)  bias = Mul(off, low)
        q1 = MatMul(x, w0)  q2 = Reshape(q1, split)  q = Transpose <perm = [0,2,1,3]> (q2)
        k1 = MatMul(x, w1)  k2 = Reshape(k1, split)  k = Transpose <perm = [0,2,3,1]> (k2)
        v1 = MatMul(x, w2)  v2 = Reshape(v1, split)  v = Transpose <perm = [0,2,1,3]> (v2)
        s = MatMul(q, k)  t = Add(s, bias)  p = Softmax(t)  a = MatMul(p, v)
        a1 = Transpose <perm = [0,2,1,3]> (a)  a2 = Reshape(a1, join)
        h = MatMul(a2, w3)  g = Gelu(h)  f = MatMul(g, w4)  y = Add(f, x) }"""
    return proto(text, weights).SerializeToString()


def tokens(batch, length):
    random = np.random.default_rng([batch, length])
    mask = np.arange(length) <= random.integers(0, max(length, 1), (batch, 1))
    return {"ids": random.integers(0, VOCABULARY, (batch, length)), "mask": mask.astype(np.int64)}


@cache
def _oracle():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(transformer(), options, ["CPUExecutionProvider"])


def transformer_answer(feed):
    return _oracle().run(None, feed)[0]


def assert_close(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)


def start_python(code, *arguments, cache_dir=None):
    """The code finds `sys`, `np` and `engine` imported, and `arguments` in `sys.argv[1:]`."""
    script = "import sys, numpy as np, engine\n" + textwrap.dedent(code)
    settings = {"PYTHONPATH": str(ROOT), "ENGINE_DEVICE": "cpu"}
    settings |= {"ENGINE_CACHE_DIR": str(cache_dir)} if cache_dir else {}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | settings, **pipes)


def output_of(process, status=0):
    """What it printed. It must end with `status`, and with nothing on its standard error."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert (process.returncode, errors) == (status, "")
    return output.strip()


def run_python(code, *arguments, cache_dir=None, status=0):
    return output_of(start_python(code, *arguments, cache_dir=cache_dir), status)
