"""What libraries touch beyond `run`: edits to a model, exception classes and subclassing."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native
from onnxruntime.transformers.io_binding_helper import TypeHelper as TheirHelper

import engine
import engine.ort as ort
from devices import counters
from engine import host_functions
from engine.frontends.onnx import simplify
from engine.ort import errors
from engine.ort.type_helper import TypeHelper
from tests.engine.samples import assert_close, dense, dense_answer, normal, proto

X = normal(3, 24)
CPU = ["CPUExecutionProvider"]


def two_heads():
    text = """g (float[N,24] x, int64[1] i) => (float[N,24] a, float[N,24] b, float[1,24] c) {
        a = Relu(x)  b = MatMul(x, w)  c = Gather(x, i) }"""
    return proto(text, {"w": normal(24, 24)}).SerializeToString()


def test_outputs_that_are_not_named_are_not_computed(device):
    session = ort.InferenceSession(two_heads(), providers=[ort.providers.provider_of(device)])
    feed = {"x": X, "i": np.array([99])}
    with pytest.raises(engine.RunError):
        session.run(None, feed)
    b, a, again = session.run(["b", "a", "b"], feed)
    assert_close(a, np.maximum(X, 0))
    assert_close(b, X @ normal(24, 24))
    assert_close(again, b)
    compiles, binding, kept = counters["compiles"], session.io_binding(), np.zeros_like(X)
    for name, value in feed.items():
        binding.bind_cpu_input(name, value)
    binding.bind_ortvalue_output("b", ort.OrtValue.ortvalue_from_numpy(kept))
    binding.bind_output("a")
    session.run_with_iobinding(binding)
    assert_close(kept, b)
    assert_close(binding.copy_outputs_to_cpu()[1], a)
    assert counters["compiles"] == compiles


@pytest.mark.parametrize("way", ["one", "several", "files"])
def test_initialisers_from_the_options(way, tmp_path):
    model, options = dense(), ort.SessionOptions()
    w = 2 * onnx.numpy_helper.to_array(model.graph.initializer[0])
    wanted = dense()
    wanted.graph.initializer[0].raw_data = w.tobytes()
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data")
    (tmp_path / "data").unlink()
    if way == "one":
        options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(w))
    elif way == "several":
        options.add_external_initializers(["w"], [ort.OrtValue.ortvalue_from_numpy(w)])
    else:
        options.add_external_initializers_from_files_in_memory(["data"], [w], [w.nbytes])
    session = ort.InferenceSession(tmp_path / "m.onnx", options, CPU)
    w[...] = 0
    for each in session, pickle.loads(pickle.dumps(session)):
        assert_close(each.run(None, {"x": X})[0], engine.load(wanted)(x=X)["y"])


@pytest.mark.parametrize(("name", "words"), [("ww", "did you mean 'w'"), ("w", r"given float32\[")])
def test_an_initialiser_that_does_not_fit(name, words):
    options = ort.SessionOptions()
    options.add_initializer(name, ort.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(engine.ModelError, match=words):
        ort.InferenceSession(dense(), options)


@pytest.mark.parametrize(("way", "key"), [("name", "N"), ("denotation", "data_batch")])
def test_free_dimensions_are_fixed_as_in_onnxruntime(way, key):
    model = dense()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    for runtime in onnxruntime, ort:
        options = runtime.SessionOptions()
        getattr(options, f"add_free_dimension_override_by_{way}")(key, 3)
        session = runtime.InferenceSession(model.SerializeToString(), options, CPU)
        assert session.get_inputs()[0].shape == [3, 24]
    assert_close(session.run(None, {"x": X})[0], dense_answer(X))
    with pytest.raises(engine.InputError, match="must have size 3"):
        session.run(None, {"x": X[:2]})


@pytest.mark.parametrize("most", [0, 1 << 30])
def test_the_optimised_model_is_plain_onnx_with_constants_folded(most, tmp_path, monkeypatch):
    monkeypatch.setattr(simplify, "_MOST_INSIDE", most)
    text = """g (float[1,4,5,5] x) => (float[1,8,3,3] y) {
        k = Constant <value_float = 2.0> ()  v = Mul(w, k)  c = Conv(x, v)
        n = BatchNormalization(c, scale, shift, shift, scale)
        d = DequantizeLinear(q, k)  y = Add(n, d) }"""
    weights = {"w": normal(8, 4, 3, 3), "scale": normal(8) ** 2, "shift": normal(8, seed=1)}
    model, options = proto(text, weights | {"q": np.int8([1, 2, 3])}), ort.SessionOptions()
    options.optimized_model_filepath = path = str(tmp_path / "tidy.onnx")
    session, feed = ort.InferenceSession(model, options, CPU), {"x": normal(1, 4, 5, 5)}
    onnx.checker.check_model(path)
    assert [n.op_type for n in onnx.load(path).graph.node] == ["Conv", "DequantizeLinear", "Add"]
    assert (tmp_path / "tidy.onnx.data").exists() == (not most)
    assert_close(onnxruntime.InferenceSession(path).run(None, feed)[0], session.run(None, feed)[0])


@pytest.mark.parametrize(
    ("model", "feed"),
    [
        ("absent.onnx", None),
        (b"not a model at all", None),
        (proto("g (float[2] x) => (float[2] y) { y = Nonesuch(x) }").SerializeToString(), None),
        (two_heads(), {"x": X[0], "i": np.array([0])}),
        (two_heads(), {"x": X, "i": np.array([9])}),
    ],
    ids=["absent", "damaged", "operator", "rank", "index"],
)
def test_errors_are_the_engines_and_of_onnxruntimes_class(model, feed):
    with pytest.raises(Exception) as theirs:
        onnxruntime.InferenceSession(model).run(None, feed)
    with pytest.raises(getattr(errors, theirs.type.__name__)) as ours:
        ort.InferenceSession(model, providers=CPU).run(None, feed)
    again = pickle.loads(pickle.dumps(ours.value))
    assert isinstance(again, engine.EngineError) and type(again) is ours.type
    assert isinstance(again, errors.NoSuchFile) == (theirs.type is native.NoSuchFile)


def test_running_out_of_memory_is_both_too(monkeypatch):
    monkeypatch.setenv("ENGINE_MEMORY_LIMIT", "1MB")
    with pytest.raises(errors.RuntimeException, match="out of memory") as caught:
        ort.InferenceSession(dense(), providers=CPU).run(None, {"x": normal(99999, 24)})
    assert isinstance(caught.value, engine.OutOfMemoryError) and caught.value.asked


class Wrapper(ort.InferenceSession):
    def __init__(self, path):
        self.model = "before"
        super().__init__(path, providers=CPU)
        self.model += " and after"
        self._options = self._load = None


class ByPath(Wrapper):
    def __getstate__(self):
        return self._model_path

    def __setstate__(self, path):
        self.__init__(path)


@pytest.mark.parametrize("kind", [Wrapper, ByPath])
def test_a_subclass_has_its_own_names_and_pickles(kind, tmp_path):
    onnx.save(dense(), path := tmp_path / "dense.onnx")
    for session in kind(path), pickle.loads(pickle.dumps(kind(path))):
        assert (type(session), session.model) == (kind, "before and after")
        assert (session._model_path, session._providers) == (str(path), CPU)
        assert session._sess_options is session.get_session_options()
        assert_close(session.run(["y"], {"x": X})[0], dense_answer(X))


def test_a_seed_makes_draws_repeat(monkeypatch):
    monkeypatch.setattr(host_functions, "_keys", list(host_functions._keys))
    session = ort.InferenceSession(proto("g (float[9] x) => (y) { y = RandomNormalLike(x) }"))

    def draws(seed):
        ort.set_seed(seed)
        return [session.run(None, {"x": X[0, :9]})[0].tobytes() for _ in range(2)]

    assert draws(1) == draws(1) and len({*draws(1), *draws(2)}) == 4


def test_types_and_devices_are_as_onnxruntime_names_them():
    session = ort.InferenceSession(two_heads())
    for kind in "onnx", "numpy", "torch":
        ours, theirs = (getattr(h, f"get_io_{kind}_type_map") for h in (TypeHelper, TheirHelper))
        assert ours(session) == theirs(session)
    ours, theirs = (runtime.OrtDevice.make("cuda", 1) for runtime in (ort, onnxruntime))
    assert (ours.device_id(), ours.device_type()) == (theirs.device_id(), theirs.device_type())
