"""The compiler emits every instruction, and each device agrees with the interpreter on them."""

import copy

import numpy as np
import pytest

import engine
from engine.vm import instructions as ins
from engine.vm.analysis.disassemble import disassemble
from engine.vm.analysis.verify import verify
from tests.engine.frontends.onnx.harness import assert_same, i64, model_of, normal
from tests.engine.vm.harness import INTERPRETED, instructions
from tests.engine.vm.programs import PROGRAMS

#: Only a model that can be traced again may depend on an input's contents.
BY_VALUE = "g (float[N,M] x, int64[1] axis) => (y) { s = ReduceSum(x, axis)  y = Neg(s) }"


def agree(program, device, **settings):
    """Returns the code that ran."""
    builder, calls = program()
    module = builder.module()
    executable = engine.compile(module, device=device, **settings)
    vm, oracle = map(engine.VirtualMachine, (executable, engine.compile(module, **INTERPRETED)))
    for name, *arguments in calls:
        before = copy.deepcopy([x for x in arguments if isinstance(x, np.ndarray | list)])
        assert_same(vm.invoke(name, *arguments), oracle.invoke(name, *arguments))
        assert_same([x for x in arguments if isinstance(x, np.ndarray | list)], before)
    verify(executable.code)
    assert all(stats.live == 0 or name != "cpu" for name, stats in vm.model.memory_stats().items())
    return executable.code


def by_value(device):
    model, oracle = (
        engine.load(model_of(BY_VALUE), **s) for s in ({"device": device}, INTERPRETED)
    )
    for axis in (0, 1, 0):
        feed = {"x": normal(2, 3), "axis": i64([axis])}
        assert_same(model.run(feed), oracle.run(feed))
    return model.executable.code


@pytest.mark.parametrize("plan_memory", [True, False])
@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_agree_with_the_interpreter(program, plan_memory, device):
    agree(program, device, plan_memory=plan_memory)


def test_every_instruction_is_emitted(device):
    codes = [agree(p, device, plan_memory=plan) for p in PROGRAMS for plan in (True, False)]
    codes.append(by_value(device))
    kinds = [
        k for k in vars(ins).values() if isinstance(k, type) and issubclass(k, ins.Instruction)
    ]
    expected = {kind.__name__ for kind in kinds if not kind.__subclasses__()}
    if device == "cpu":
        expected.remove("DeviceCopy")  # There is nowhere to copy to.
    assert {name for code in codes for name in instructions(code)} == expected
    text = "\n".join(map(disassemble, codes))
    assert all(name in text for name in expected)
