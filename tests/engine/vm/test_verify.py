"""The verifier refuses damaged bytecode."""

from dataclasses import replace

import pytest

import engine
from engine.vm import instructions as ins
from engine.vm.analysis.verify import verify
from tests.engine.vm import programs


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        (ins.Branch, {"target": 999}, "leads out of the function"),
        (ins.Branch, {"args": ()}, "wrong number of registers"),
        (ins.Return, {"args": (999,)}, "a register that does not exist"),
        (ins.RunSegment, {"segment": 999}, "a segment that does not exist"),
        (ins.RunSegment, {"sizes": None}, "no table of sizes"),
        (ins.AllocTensors, {"device": 5}, "a device that does not exist"),
        (ins.AllocTensors, {"outs": (0,)}, "read before it is written"),
        (ins.TailCall, {"function": "absent"}, "'absent', which does not exist"),
        (ins.Kill, {"registers": (1,)}, "clears a register that is read later"),
        (ins.ShapeOf, {"args": (1, 0)}, "arguments are not checked first"),
    ],
)
def test_damage_is_named(kind, changes, cause):
    code = engine.compile(programs.recursion()[0].module(), device="cpu").code
    verify(code)
    first, *others = code.functions
    listing = list(first.instructions)
    position = list(map(type, listing)).index(kind)
    listing[position] = replace(listing[position], **changes)
    with pytest.raises(engine.ModelError, match=cause):
        verify(replace(code, functions=(replace(first, instructions=tuple(listing)), *others)))
