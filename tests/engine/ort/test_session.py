"""engine.ort, used as programs use onnxruntime, and beside it where both can answer."""

import json
import pickle
import queue
import warnings

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import engine
import engine.ort as ort
from devices import registry
from engine.ort import options as options_module
from tests.engine.samples import assert_close, dense, dense_answer, normal, proto

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = normal(3, 24)


def described():
    text = """two (float[batch,2,?] x, seq(int64[N]) s, float[2] k)
        => (float[batch,2,?] y, int64 n) {
        u = Unsqueeze(k, last)  y = Mul(x, u)  n = SequenceLength(s) }"""
    model = proto(text, {"k": np.float32([2, 3]), "last": np.array([1])})
    model.producer_name, model.domain, model.model_version = "maker", "example", 4
    model.doc_string, model.graph.doc_string = "of the model", "of the graph"
    helper.set_model_props(model, {"labels": "a,b"})
    return model.SerializeToString()


FEED = {"x": normal(1, 2, 3), "s": [np.arange(2), np.arange(3)]}


@pytest.fixture(scope="module")
def pair():
    return [
        runtime.InferenceSession(described(), providers=[CPU]) for runtime in (ort, onnxruntime)
    ]


@pytest.fixture(autouse=True)
def strict_warnings(monkeypatch):
    monkeypatch.setattr(options_module, "_warned", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.parametrize("getter", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_ports_are_as_onnxruntime_gives_them(pair, getter):
    ours, theirs = ([(p.name, p.type, p.shape) for p in getattr(s, getter)()] for s in pair)
    assert ours == theirs != []


def test_metadata_is_as_onnxruntime_gives_it(pair):
    ours, theirs = (session.get_modelmeta() for session in pair)
    assert vars(ours) == {name: getattr(theirs, name) for name in vars(ours)}


@pytest.mark.parametrize("names", [None, [], ["n"], ["n", "y"]])
@pytest.mark.parametrize("override", [{}, {"k": np.float32([5, 7])}])
def test_outputs_by_name_and_overridden_initialisers(pair, names, override):
    ours, theirs = (session.run(names, FEED | override) for session in pair)
    for got, want in zip(ours, theirs, strict=True):
        assert_close(got, want)


def test_bad_output_names(pair):
    with pytest.raises(engine.InputError, match="unknown output 'yy'; did you mean 'y'"):
        pair[0].run(["yy"], FEED)
    with pytest.raises(engine.InputError, match="must be a list"):
        pair[0].run("y", FEED)


def test_options_become_settings():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ort.InferenceSession(dense(), sess_options=options, providers=[CPU])
    config = session.model.config
    assert (config.threads, config.for_device("cpu").allocator) == (1, "naive")
    assert not config.plan_memory
    assert session.get_session_options() == options
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_an_option_with_no_effect_warns_once_at_the_callers_line():
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.execution_mode, run_options.logid = ort.ExecutionMode.ORT_PARALLEL, "request"
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            options.add_session_config_entry("a", "1")
            session = ort.InferenceSession(dense(), options, [(CPU, {"b": 1})])
            session.run(None, {"x": X}, run_options)
    assert [str(w.message).removesuffix(" has no effect in Tensor Engine") for w in caught] == [
        "the session config entry 'a'",
        "SessionOptions.execution_mode",
        f"the option 'b' of {CPU}",
        "RunOptions.logid",
    ]
    assert {w.filename for w in caught} == {__file__}


def test_options_that_would_change_answers_are_refused():
    with pytest.raises(engine.UnsupportedError, match=r"engine\.operator"):
        ort.SessionOptions().register_custom_ops_library("library.so")


def test_a_missing_provider_is_never_skipped_quietly():
    usable = any(device.name == "cuda:0" for device in registry.survey()[0])
    assert ort.get_available_providers() == [CUDA] * usable + [CPU]
    assert ort.get_all_providers() == [CUDA, CPU]
    absent = (CUDA, {"device_id": 99})
    with pytest.warns(UserWarning, match=f"cannot be used.*Using {CPU}") as caught:
        session = ort.InferenceSession(dense(), providers=["OtherExecutionProvider", absent, CPU])
    assert (len(caught), session.get_providers()) == (2, [CPU])
    with pytest.raises(engine.DeviceError, match=f"{CUDA} cannot be used"):
        ort.InferenceSession(dense(), providers=[absent])


@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": CPU},
        {"providers": [3]},
        {"providers": [(CPU, "option")]},
        {"providers": [(CUDA, {"device_id": "first"})]},
        {"providers": [CPU], "provider_options": [{}, {}]},
        {"sess_options": [CPU]},
    ],
    ids=str,
)
def test_malformed_arguments(arguments):
    with pytest.raises(engine.ConfigError):
        ort.InferenceSession(dense(), **arguments)


def test_the_cuda_provider_and_its_options(gpu):
    assert (ort.get_available_providers(), ort.get_device()) == ([CUDA, CPU], "GPU")
    given = {"device_id": "0", "gpu_mem_limit": 1 << 30, "use_tf32": 0}
    session = ort.InferenceSession(dense(), providers=[CUDA, CPU], provider_options=[given, {}])
    assert session.get_providers() == [CUDA, CPU]
    assert session.get_provider_options()[CUDA]["gpu_mem_limit"] == str(1 << 30)
    assert session.model.config.for_device(gpu).memory_limit == 1 << 30
    assert_close(session.run(None, {"x": X})[0], dense_answer(X))
    session.set_providers([CPU])
    assert session.get_providers() == [CPU]
    assert_close(session.run(None, {"x": X})[0], dense_answer(X))


def test_run_async(pair):
    done = queue.Queue()
    pair[0].run_async(["n"], FEED, lambda *given: done.put(given), "first")
    assert done.get(timeout=60) == ([2], "first", "")
    pair[0].run_async(None, {}, lambda *given: done.put(given), "second")
    assert "missing inputs" in done.get(timeout=60)[2]


def test_profiling(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = pickle.loads(pickle.dumps(ort.InferenceSession(dense(), options, [CPU])))
    for _ in range(2):
        assert_close(session.run(None, {"x": X})[0], dense_answer(X))
    path = session.end_profiling()
    (written,) = tmp_path.iterdir()
    assert str(written) == path and session.end_profiling() == ""
    assert [event["cat"] for event in json.loads(written.read_text())] == ["matmul", "call"] * 2
