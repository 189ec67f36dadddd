"""Models that onnxruntime's own quantiser and optimiser have rewritten."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from tests.engine.frontends.onnx.harness import check, i32, model_of, normal, oracle, run, steps


def kinds(model):
    return {node.op_type for node in model.graph.node if node.domain}


def optimised(model, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_encoder(per_channel, tmp_path):
    text = """g (int32[b,s] ids, int32[b,s] kinds, int32[b,s] mask) => (float[s,2,b,8] y)
        <float[s,b,16] t> {
        [e] e, lengths = com.microsoft.EmbedLayerNormalization
            (ids, kinds, words, places, segments, gamma, beta, mask)
        [a] a = com.microsoft.Attention <num_heads = 2> (e, w, bias, lengths)
        [m] m = MatMul(a, dense)
        [t] t = Transpose <perm = [1,0,2]> (m)
        [y] y = LSTM <hidden_size = 8, direction = "bidirectional"> (t, inward, around) }"""
    shapes = {"words": (9, 16), "places": (6, 16), "segments": (2, 16), "gamma": (16,)}
    shapes |= {"beta": (16,), "w": (16, 48), "bias": (48,), "dense": (16, 16)}
    shapes |= {"inward": (2, 32, 16), "around": (2, 32, 8)}
    weights = {name: normal(*shape, seed=len(name)) / 3 for name, shape in shapes.items()}
    quantization.quantize_dynamic(
        model_of(text, weights=weights),
        tmp_path / "quantised.onnx",
        per_channel=per_channel,
        reduce_range=True,  # Without VNNI, onnxruntime's products of whole bytes saturate.
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    model = optimised(onnx.load(tmp_path / "quantised.onnx"), tmp_path / "optimised.onnx")
    assert kinds(model) >= {"QEmbedLayerNormalization", "QAttention", "DynamicQuantizeLSTM"}
    feed = {"ids": i32(steps(2, 5) % 9), "kinds": i32(steps(2, 5) % 2)}
    check(model, feed | {"mask": i32([[1] * 5, [1, 1, 1, 0, 0]])}, atol=5e-3)


def test_a_statically_quantised_convolution_with_its_channels_moved(tmp_path):
    text = """g (float[1,4,8,8] x) => (float[1,8,1,1] y) {
        [a] a = Conv <pads = [1,1,1,1]> (x, first)
        [b] b = MaxPool <kernel_shape = [2,2], strides = [2,2]> (a)
        [c] c = Conv(b, second)
        [d] d = Add(b, c)
        [y] y = GlobalAveragePool(d) }"""
    feed = {"x": normal(1, 4, 8, 8)}

    class Samples(quantization.CalibrationDataReader):
        left = iter([feed])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(
        model_of(text, weights={"first": normal(8, 4, 3, 3) / 6, "second": normal(8, 8, 1, 1) / 3}),
        tmp_path / "quantised.onnx",
        Samples(),
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
    )
    model = optimised(onnx.load(tmp_path / "quantised.onnx"), tmp_path / "optimised.onnx")
    assert kinds(model) >= {"QLinearConv", "NhwcMaxPool", "QLinearAdd"}
    (want,), (got,) = oracle(model)(feed), run(model, feed, executor="vm")
    np.testing.assert_allclose(got, want, atol=np.ptp(want) / 100)
