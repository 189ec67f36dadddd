"""Finds, while tracing, what a value is for the sample inputs, by running the graph so far."""

from typing import Any

from devices.kernel.symbolic import Dim, substitute
from engine.graph.guards import NeedsInputs
from engine.graph.primitives import Check
from engine.graph.site import Site
from engine.graph.value import Value
from engine.interpreter.dataflow import Frame
from engine.ir.tracer import Scope, Tracer


def sample_of(tracer: Tracer, value: Value) -> Any:
    """Inside a loop, this is the value on the first trip."""
    return _run_so_far(tracer).get(value)


def sample_size(tracer: Tracer, size: Dim) -> int:
    return _run_so_far(tracer).size(size)


def confirm_assumptions(tracer: Tracer) -> None:
    """Raises Respecialise if the sample inputs break a guard, or NeedsInputs if there are none."""
    if tracer.has_assumed and tracer.samples.inputs is None:
        raise NeedsInputs(str(tracer.site))
    checks = [node.op for node in tracer.scopes[-1].nodes if isinstance(node.op, Check)]
    # Only a guess about data can be wrong: the sizes of the inputs steered all the others.
    if any(c.assumed and substitute(c.condition, tracer.input_sizes) != 1 for c in checks):
        _run_so_far(tracer)


def _run_so_far(tracer: Tracer) -> Frame:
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
    return frame
