"""Whole models on the GPU, against the CPU: BERT encoders, one of MiniLM's size, and a ResNet."""

from functools import cache

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import engine
from devices import DeviceError, counters, get_device
from devices.registry import adopt, survey
from tests import cuda_emulator
from tests.cuda_emulator import real_compiler
from tests.devices.harness import by_interface, open_context, random

VOCABULARY, POSITIONS = 50, 16


def gains(width):
    return 1 + 0.1 * random(width)


class Graph:
    """Nodes and weights are named `scope.number`, for placement patterns."""

    def __init__(self):
        self.nodes, self.weights, self.scope = [], [], ""

    def op(self, kind, *inputs, **attributes):
        name = f"{self.scope}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value):
        name = f"{self.scope}.weight{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, *shape):
        scale = min(0.2, shape[0] ** -0.5)
        return self.constant(scale * random(*shape, seed=len(self.weights)))

    def number(self, value):
        return self.constant(np.float32(value))

    def linear(self, x, inputs, outputs):
        return self.op(
            "Add", self.op("MatMul", x, self.weight(inputs, outputs)), self.weight(outputs)
        )

    def norm(self, x, width):
        """Spelled out, like `gelu`, as in MiniLM's export."""
        last = self.constant([-1])
        centred = self.op("Sub", x, self.op("ReduceMean", x, last))
        variance = self.op("ReduceMean", self.op("Pow", centred, self.number(2)), last)
        deviation = self.op("Sqrt", self.op("Add", variance, self.number(1e-12)))
        scaled = self.op("Mul", self.op("Div", centred, deviation), self.constant(gains(width)))
        return self.op("Add", scaled, self.weight(width))

    def gelu(self, x):
        gate = self.op(
            "Add", self.op("Erf", self.op("Div", x, self.number(2**0.5))), self.number(1)
        )
        return self.op("Mul", self.op("Mul", x, gate), self.number(0.5))

    def conv(self, x, inputs, outputs, window, stride=1):
        weights = self.weight(outputs, inputs, window, window), self.weight(outputs)
        return self.op("Conv", x, *weights, pads=[window // 2] * 4, strides=[stride] * 2)

    def model(self, inputs, result, shape):
        self.nodes.append(helper.make_node("Identity", [result], ["y"]))
        ports = [helper.make_tensor_value_info(*port) for port in inputs]
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, shape)
        graph = helper.make_graph(self.nodes, "model", ports, [y], self.weights)
        opsets = [helper.make_opsetid("", 20)]
        return helper.make_model(graph, opset_imports=opsets).SerializeToString()


@cache
def encoder(layers=2, width=32, heads=2):
    g = Graph()
    g.scope = "first"
    length = g.op("Shape", "ids", start=1)
    positions = g.op("Slice", g.constant(np.arange(POSITIONS)), g.constant([0]), length)
    x = g.op("Gather", g.weight(VOCABULARY, width), "ids")
    x = g.norm(g.op("Add", x, g.op("Gather", g.weight(POSITIONS, width), positions)), width)
    g.scope = "mask"
    mask = g.op("Cast", g.op("Unsqueeze", "mask", g.constant([1, 2])), to=TensorProto.FLOAT)
    hidden = g.op("Mul", g.op("Sub", g.number(1), mask), g.number(-1e4))
    for layer in range(layers):
        g.scope = f"layer{layer}"
        split = g.constant([0, 0, heads, width // heads])
        q, k, v = (
            g.op("Transpose", g.op("Reshape", g.linear(x, width, width), split), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = g.op("Add", g.op("Div", g.op("MatMul", q, k), g.number(4)), hidden)
        mixed = g.op("Transpose", g.op("MatMul", g.op("Softmax", scores), v), perm=[0, 2, 1, 3])
        mixed = g.op("Reshape", mixed, g.constant([0, 0, width]))
        x = g.norm(g.op("Add", g.linear(mixed, width, width), x), width)
        wide = g.gelu(g.linear(x, width, 4 * width))
        x = g.norm(g.op("Add", g.linear(wide, 4 * width, width), x), width)
    inputs = [(name, TensorProto.INT64, ["batch", "length"]) for name in ("ids", "mask")]
    return g.model(inputs, x, ["batch", "length", width])


def minilm():
    return encoder(layers=6, width=384, heads=12)


@cache
def resnet():
    g = Graph()
    g.scope = "first"
    x = g.op("Relu", g.conv("image", 3, 16, 7, stride=2))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer in range(2):
        g.scope = f"layer{layer}"
        y = g.op("Relu", g.conv(g.op("Relu", g.conv(x, 16, 8, 1)), 8, 8, 3))
        x = g.op("Relu", g.op("Add", g.conv(y, 8, 16, 1), x))
    logits = g.linear(g.op("Flatten", g.op("GlobalAveragePool", x)), 16, 10)
    return g.model([("image", TensorProto.FLOAT, ["batch", 3, 20, 20])], logits, ["batch", 10])


def tokens(batch, length=9):
    mask = np.ones((batch, length), np.int64)
    mask[1::2, length // 2 :] = 0
    return {"ids": random(batch, length, dtype=np.int64) % VOCABULARY, "mask": mask}


def images(batch):
    return {"image": random(batch, 3, 20, 20)}


FEEDS = {encoder: tokens, minilm: tokens, resnet: images}
PLACEMENTS = {"one GPU": {}, "CPU and GPU": {"first.*": "cpu"}, "two GPUs": {"layer1.*": "cuda:1"}}


@cache
def on_cpu(build, batch):
    return engine.load(build(), device="cpu")(FEEDS[build](batch))["y"]


def devices_at_work(model):
    code = model.executable.code
    return {code.devices[placed.device] for placed in code.segments}


def check(model, build, tolerance=1e-4):
    for batch in (2, 2, 2, 1):  # Directly, on capture, on replay, and with other sizes.
        got = model(FEEDS[build](batch))["y"]
        np.testing.assert_allclose(got, on_cpu(build, batch), rtol=tolerance, atol=tolerance)


@pytest.fixture
def emulator():
    with cuda_emulator.install(devices=2) as installed:
        yield installed
    real_compiler.check(installed.sources)


@pytest.fixture
def gpu(request):
    """Like the usual one, but what runs on the emulator goes through NVRTC too."""
    try:
        get_device("cuda:0")
    except DeviceError:
        request.getfixturevalue("emulator")
    return "cuda:0"


@pytest.mark.parametrize("order", ["forward", "backward"])
@pytest.mark.parametrize("allocator", ["naive", "pooled"])
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("build", [encoder, resnet])
def test_the_emulated_gpu_agrees_with_the_cpu(emulator, build, placement, allocator, order):
    emulator.warp_order = order
    pins = PLACEMENTS[placement]
    model = engine.load(build(), device="cuda:0", allocator=allocator, placement=pins)
    check(model, build)
    stats = model.memory_stats()
    assert all(stats[name].peak_live for name in ("cuda:0", *pins.values()) if name != "cpu")
    assert (emulator.counts["graph_launches"] > 0) == (allocator == "pooled")
    assert {*pins.values(), "cuda:0"} == devices_at_work(model)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_model_of_minilms_size(gpu, placement):
    pins = PLACEMENTS[placement]
    if not {device.name for device in survey()[0]}.issuperset(pins.values()):
        pytest.skip("only one GPU")
    model = engine.load(minilm(), device=gpu, placement=pins)
    np.testing.assert_allclose(model(tokens(2))["y"], on_cpu(minilm, 2), rtol=1e-4, atol=1e-4)
    assert {*pins.values(), gpu} == devices_at_work(model)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("build", [encoder, resnet])
def test_each_precision(gpu, build, precision):
    model = engine.load(build(), device=gpu, precision=precision)
    check(model, build, 1e-4 if precision == "fp32" else 5e-2)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("build", [encoder, resnet])
def test_the_precision_reaches_the_products(emulator, build, precision):
    """On the emulator only: a real cuBLAS may keep float32 for small products."""
    y = engine.load(build(), device="cuda:0", precision=precision)(FEEDS[build](2))["y"]
    error = np.linalg.norm(y - on_cpu(build, 2)) / np.linalg.norm(y)
    assert (error > 1e-5) == (precision != "fp32"), error


def test_minilm_needs_at_most_60_launches_and_then_one_graph(emulator):
    model, counts = engine.load(minilm(), device="cuda:0"), emulator.counts
    model(tokens(1))
    assert 0 < counts["launches"] + counts["gemms"] <= 60
    for _ in range(2):
        model(tokens(1))
    counts.clear()
    model(tokens(1))
    del counts["device_copies"], counts["scalar_operations"]
    # The inputs go up; the output and the fault flag come down.
    assert counts == {"graph_launches": 1, "uploads": 2, "downloads": 2, "synchronizations": 1}


def test_gpu_inputs_give_gpu_outputs(gpu):
    context, model = open_context(), engine.load(encoder(), device=gpu)
    y = model({name: context.receive(array) for name, array in tokens(2).items()})["y"]
    assert y.device == gpu and adopt(y).address == y.address
    np.testing.assert_allclose(np.asarray(y), on_cpu(encoder, 2), atol=1e-4)


def test_a_strided_gpu_input(gpu):
    image = images(2)["image"]
    stored = open_context().receive(image.transpose(0, 2, 3, 1))
    strides = np.empty(stored.shape, stored.dtype).transpose(0, 3, 1, 2).strides
    view = by_interface(stored, shape=image.shape, strides=strides)
    y = engine.load(resnet(), device=gpu)(image=view)["y"]
    np.testing.assert_allclose(y.numpy(), on_cpu(resnet, 2), atol=1e-4)


@real_compiler.needed
@pytest.mark.parametrize("build", [encoder, resnet])
def test_compiling_for_an_absent_gpu_fills_the_cache(build, tmp_path):
    compiled = []
    for _ in range(2):
        before = counters["compiles"]
        engine.compile(build(), device="cuda", arch="sm_90", cache_dir=tmp_path)
        compiled.append(counters["compiles"] - before)
    assert compiled[0] > 0 == compiled[1]


def test_a_bad_index_names_its_node_and_the_model_still_works(gpu):
    model, feed = engine.load(encoder(), device=gpu), tokens(2)
    feed["ids"][1, 3] = 1 << 40
    for _ in range(3):
        with pytest.raises(engine.RunError, match=r"first\.2"):
            model(feed)
    check(model, encoder)


def test_out_of_memory_raises_and_the_model_still_works(gpu):
    model = engine.load(encoder(), device=gpu, memory_limit=4 << 20)
    with pytest.raises(MemoryError):
        model(tokens(4000))
    check(model, encoder)


def test_auto_takes_a_gpu_only_if_there_is_one(emulator):
    assert engine.load(resnet()).device == "cuda:0"
    emulator.devices = 0
    assert get_device("auto").name == engine.load(resnet()).device == "cpu"
    with pytest.raises((DeviceError, engine.EngineError), match="nvidia-smi"):
        engine.load(resnet(), device="cuda:0")
