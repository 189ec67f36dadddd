"""Finds, while tracing, what a value is for the sample inputs, by running the graph so far."""

from typing import Any

from engine.interpreter.dataflow import Frame
from engine.ir.graph import Site
from engine.ir.tracer import NeedsInputs, Scope, Tracer
from engine.ir.value import Value


def sample_of(tracer: Tracer, value: Value) -> Any:
    """Inside a loop, this is the value on the first trip."""
    inputs = tracer.samples.inputs
    if inputs is None:
        raise NeedsInputs(str(tracer.site))
    if tracer.probe is None:
        tracer.probe = {}
    progress: dict[Scope, tuple[Frame, int]] = tracer.probe
    frame = Frame()
    for depth, scope in enumerate(tracer.scopes):
        if scope not in progress:
            inner = frame.child()
            arguments = [frame.get(argument) for argument in scope.first_arguments]
            arguments = arguments if depth else [inputs[param.name] for param in scope.params]
            for param, argument in zip(scope.params, arguments, strict=True):
                inner.bind(param, argument, Site(param.name))
            progress[scope] = inner, 0
        outer, (frame, done) = frame, progress[scope]
        frame.sizes.update(outer.sizes)
        for node in scope.nodes[done:]:
            frame.fire(node)
        progress[scope] = frame, len(scope.nodes)
    return frame.get(value)
