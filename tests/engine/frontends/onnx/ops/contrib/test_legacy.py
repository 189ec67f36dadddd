"""Old operators, and small ones of com.microsoft, against onnxruntime."""

import numpy as np
import pytest

from engine.errors import ModelError, ShapeError
from tests.engine.frontends.onnx.harness import (
    TRACED,
    check,
    f32,
    graph,
    i32,
    i64,
    normal,
    oracle,
    run,
    steps,
)

IMAGE = normal(2, 3, 5, 6)


@pytest.mark.parametrize(
    ("operator", "attributes", "more"),
    [
        ("Affine", "alpha=0.5, beta=2.0", []),
        ("Crop", "border=[1, 2, 3, 0]", []),
        ("Crop", "border=[1, 2, 0, 0], scale=[2, 4]", []),
        ("DynamicSlice", "", [i32([1, -4]), i32([9, -1]), i32([1, 3])]),
        ("ImageScaler", "scale=0.5, bias=[1.0, 2.0, 3.0]", []),
        ("ParametricSoftplus", "alpha=0.5, beta=90.0", []),
        ("Scale", "scale=3.0", []),
        ("ScaledTanh", "alpha=0.5, beta=2.0", []),
        ("MemcpyToHost", "", []),
        ("MemcpyFromHost", "", []),
    ],
)
def test_operators_that_onnx_dropped(operator, attributes, more):
    model, feed = graph(operator, attributes, [IMAGE, *more], domain="")
    want = oracle(model)(feed)
    for model.opset_import[0].version in (9, 21):
        check(model, feed, want=want, executors=TRACED)


@pytest.mark.parametrize(
    ("operator", "attributes", "message"),
    [
        ("Crop", "border=[3, 0, 4, 0]", "does not fit an axis of 6"),
        ("Crop", "border=[0, 1, 0, 0], scale=[5, 1]", "does not fit an axis of 5"),
        ("Crop", "border=[-1, 0, 0, 0]", "none of them negative"),
        ("ImageScaler", "bias=[1.0, 2.0]", "counts of channels and of biases"),
    ],
)
def test_refusals(operator, attributes, message):
    with pytest.raises((ModelError, ShapeError), match=message):
        run(*graph(operator, attributes, [IMAGE], domain=""))


@pytest.mark.parametrize(
    ("operator", "attributes", "inputs"),
    [
        (
            "ConvTransposeWithDynamicPads",
            "strides=[2, 1]",
            [IMAGE, normal(3, 2, 3, 3), i64([1, 0, 1, 2])],
        ),
        ("DynamicTimeWarping", "", [normal(1, 5, 9)]),
        ("DynamicTimeWarping", "", [f32(steps(7, 4) % 2)]),
        ("ExpandDims", "", [IMAGE, i32(-2)]),
        ("GatedAdd", "", [IMAGE, IMAGE * 2, normal(2, 3, 5, 1)]),
        ("GatedRMSNorm", "", [IMAGE, normal(3), normal(2, 3, 5, 6, seed=1)]),
        ("GatedRMSNorm", 'activation="sigmoid"', [IMAGE, normal(6), -IMAGE]),
        ("GatherND", "", [IMAGE, i32([[1, 2], [0, 0]])]),
        ("GridSample", 'mode="bicubic"', [IMAGE, normal(2, 2, 2, 2)]),
        ("MatMulInteger16", "", [steps(3, 4, dtype=np.int16), -steps(4, 5, dtype=np.int16)]),
        ("MurmurHash3", "seed=7", [i32([[0, -5, 99]])]),
        ("MurmurHash3", "seed=-1", [normal(3).astype(np.float64)]),
        ("MurmurHash3", "positive=0", [np.array(["", "a", "four", "naïve text"], object)]),
        ("Pad", 'mode="edge"', [normal(2, 3), i64([[0, 2, 1, 0]])]),
        ("Pad", "", [normal(2, 3), i64([0, 2, 1, 0]), f32([3])]),
        ("Range", "", [i32([2]), i32([6])]),
        ("TransposeMatMul", "transA=1, alpha=0.5", [IMAGE, IMAGE]),
        ("Trilu", "upper=0", [IMAGE, i64(1)]),
        ("UnfoldTensor", "dim=2, size=3, step=2", [IMAGE]),
    ],
)
def test_small_operators(operator, attributes, inputs):
    check(*graph(operator, attributes, inputs), executors=TRACED)


def test_unique_keeps_the_order_of_arrival():
    check(*graph("Unique", "", [f32([2, 1, 1, 3, 4, 3])], "y, places, counts"), executors=TRACED)


@pytest.mark.parametrize(
    ("metric", "dtype"), [("sqeuclidean", "float32"), ("euclidean", "float64")]
)
def test_distances(metric, dtype):
    inputs = [normal(5, 19).astype(dtype), normal(7, 19).astype(dtype)]
    check(*graph("CDist", f'metric="{metric}"', inputs))
    far = inputs[0] + 1000
    assert not run(*graph("CDist", f'metric="{metric}"', [far, far]))[0].diagonal().any()


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        ("BiasAdd(x, bias, x)", "a = Add(x, bias)  y = Add(a, x)"),
        (
            "BiasSoftmax <axis = 3, is_inner_broadcast = 0> (x, plane)",
            "a = Add(x, plane)  y = Softmax(a)",
        ),
        (
            "BiasSoftmax <axis = 3, is_inner_broadcast = 1> (x, row)",
            "a = Add(x, row)  y = Softmax(a)",
        ),
        (
            'FusedMatMulActivation <transB = 1, activation = "Elu", activation_alpha = 0.5> (x, x)',
            "a = com.microsoft.FusedMatMul <transB = 1> (x, x)  y = Elu <alpha = 0.5> (a)",
        ),
        (
            "SwiGLU <activation_alpha = 2.0, limit = 1.0> (x)",
            """a, b = Split <axis = 3, num_outputs = 2> (x)  c = Min(a, one)  low = Neg(one)
            d = Clip(b, low, one)  e = com.microsoft.QuickGelu <alpha = 2.0> (c)  y = Mul(e, d)""",
        ),
        (
            "NhwcConv <pads = [1,0,0,1]> (x, last, bias)",
            "a = Conv <pads = [1,0,0,1]> (first, w, bias)  y = Transpose <perm = [0,2,3,1]> (a)",
        ),
        (
            'NhwcFusedConv <pads = [1,0,0,1], activation = "Relu"> (x, w, bias, x)',
            """a = Conv <pads = [1,0,0,1]> (first, w, bias)  b = Add(a, first)  c = Relu(b)
            y = Transpose <perm = [0,2,3,1]> (c)""",
        ),
        (
            "GroupNorm <groups = 2, activation = 0, channels_last = 0> (first, bias, bias)",
            "y = GroupNormalization <num_groups = 2> (first, bias, bias)",
        ),
        (
            "SkipGroupNorm <groups = 3, activation = 1> (x, bias, bias, skip, bias)",
            """a = Add(x, row)  b = Add(a, bias)  c = Transpose <perm = [0,3,1,2]> (b)
            d = GroupNormalization <num_groups = 3> (c, bias, bias)  e = Sigmoid(d)  f = Mul(d, e)
            y = Transpose <perm = [0,2,3,1]> (f)""",
        ),
    ],
)
def test_operators_with_no_kernel_for_the_cpu_mean_their_parts(fused, plain):
    start = "g (float[2,3,5,6] x) => (y) { first = Transpose <perm = [0,3,1,2]> (x)"
    weights = {"bias": normal(6), "plane": normal(5, 6), "skip": normal(2, 6), "one": f32(1)}
    weights |= {"row": weights["skip"][:, None, None], "w": normal(6, 6, 2, 2)}
    weights["last"] = weights["w"].transpose(0, 2, 3, 1)
    want = oracle(f"{start} {plain} }}", weights=weights)({"x": IMAGE})
    text = f"{start} y = com.microsoft.{fused} }}"
    check(text, {"x": IMAGE}, weights=weights, want=want, executors=TRACED)
