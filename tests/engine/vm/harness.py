"""Runs a program in the interpreter and in the VM, and looks inside the compiled code."""

import engine
from devices.segment import Jump
from engine.vm.analysis.verify import verify
from tests.engine.frontends.onnx.harness import assert_same, model_of, oracle

INTERPRETED = {"executor": "interpreter"}
#: With no planning, every kernel is a segment and the VM runs each loop and branch itself.
ON_THE_HOST = [INTERPRETED, {"device": "cpu"}, {"device": "cpu", "plan_memory": False}]


def check(text, feeds, opset=21, weights=None, *, device="cpu", want=None, atol=1e-5):
    """Each way of running on `device` gives what onnxruntime does, or `want[n]` for `feeds[n]`."""
    answers = want or list(map(oracle(text, opset, weights), feeds))
    for settings in ON_THE_HOST if device == "cpu" else [{"device": device}]:
        model = engine.load(model_of(text, opset, weights), **settings)
        for feed, answer in zip(feeds, answers, strict=True):
            assert_same(model.run(feed), answer, atol=atol)
        if settings is not INTERPRETED and model.executable.code:
            verify(model.executable.code)


def load(text, opset=21, weights=None, **settings):
    return engine.load(model_of(text, opset, weights), **{"device": "cpu"} | settings)


def machine(builder, **settings):
    return engine.VirtualMachine(engine.compile(builder.module(), **{"device": "cpu"} | settings))


def instructions(code):
    """The name of each instruction, in order."""
    return [type(i).__name__ for function in code.functions for i in function.instructions]


def native_trip(code):
    """The steps of the one loop that lies inside a segment."""
    (trip,) = [
        placed.segment.steps[step.target : n + 1]
        for placed in code.segments
        for n, step in enumerate(placed.segment.steps)
        if isinstance(step, Jump) and step.target <= n
    ]
    return trip
