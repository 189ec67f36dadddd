"""`engine.load` follows the Python state of a module, and leaves it as it was."""

import copy
import dataclasses
import functools
import itertools
import random
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import engine
from engine.pytorch.tracing.capture import Trace
from tests.engine.pytorch.ways import Module, check, compiled, loaded

SCALE, CALLS = 2.0, 0
SETTINGS = ModuleType("settings")
SETTINGS.scale = 2.0


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


def helper(x):
    return x * SCALE


def in_a_closure():
    scale = 2.0

    def change(_):
        nonlocal scale
        scale = 3.0

    return Module(lambda m, x: x * scale), change


def tensor_in_a_closure():
    scale = torch.ones(4)
    return Module(lambda m, x: x * scale), lambda _: scale.mul_(3)


def on_the_class():
    class Scaled(nn.Module):
        scale = 2.0

        def forward(self, x):
            return x * self.scale

    return Scaled(), lambda m: setattr(Scaled, "scale", 3.0)


def case(function, change, **attributes):
    return lambda: (Module(function, **copy.deepcopy(attributes)), change)


CHANGES = {
    "number": case(lambda m, x: x * m.n, lambda m: setattr(m, "n", 3), n=2),
    "type of a number": case(lambda m, x: x.long() * m.n, lambda m: setattr(m, "n", 2.0), n=2),
    "new attribute": case(lambda m, x: x * getattr(m, "n", 1), lambda m: setattr(m, "n", 3)),
    "config": case(lambda m, x: x * m.c.n, lambda m: setattr(m.c, "n", 3), c=SimpleNamespace(n=2)),
    "slot": case(lambda m, x: x * m.c.scale, lambda m: setattr(m.c, "scale", 3), c=Slotted()),
    "nested dict": case(
        lambda m, x: x * m.d["a"][0], lambda m: m.d["a"].insert(0, 3), d={"a": [2]}
    ),
    "tensor in a list": case(lambda m, x: x * m.t[0], lambda m: m.t[0].mul_(3), t=[torch.ones(4)]),
    "item of a tensor": case(lambda m, x: x * m.t.item(), lambda m: m.t.mul_(3), t=torch.ones(1)),
    "list of a tensor": case(
        lambda m, x: x * m.t.tolist()[1], lambda m: m.t.mul_(3), t=torch.ones(2)
    ),
    "truth of a tensor": case(
        lambda m, x: x if m.t else -x, lambda m: m.t.zero_(), t=torch.ones(1)
    ),
    "tensor of tensors": case(
        lambda m, x: x * torch.tensor([m.t]), lambda m: m.t.mul_(3), t=torch.ones(())
    ),
    "array": case(
        lambda m, x: x * torch.from_numpy(m.a), lambda m: m.a.fill(3), a=np.ones(4, np.float32)
    ),
    "function": case(lambda m, x: x, lambda m: setattr(m, "function", lambda m, x: -x)),
    "hook": case(lambda m, x: x + 1, lambda m: m.register_forward_hook(lambda m, x, y: y * 3)),
    "mode": case(lambda m, x: x * (2 + m.training), lambda m: m.eval()),
    "global": case(lambda m, x: helper(x), lambda m: globals().update(SCALE=SCALE + 1)),
    "name in a module": case(
        lambda m, x: x * SETTINGS.scale, lambda m: setattr(SETTINGS, "scale", SETTINGS.scale + 1)
    ),
    "closure": in_a_closure,
    "tensor in a closure": tensor_in_a_closure,
    "class": on_the_class,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_load_is_seen(name, monkeypatch):
    (module, change), x = CHANGES[name](), torch.randn(2, 4) * 9
    model = loaded(module, x, executor="interpreter")
    with monkeypatch.context() as patch:
        patch.delattr(Trace, "finish")
        check(model, module, x)
    before = module(x).clone()
    change(module)
    assert module(x).dtype != before.dtype or not torch.equal(module(x), before)
    check(model, module, x)


def assigns_buffer(m, x):
    m.state = m.state + x
    return m.state * 1


def writes_buffer(m, x):
    m.state[0] += 1
    return x * m.state


def writes_data(m, x):
    m.state.data = m.state + 1
    return x * m.state


def keeps_input_in_buffer(m, x):
    m.state = x * 2
    return x + 1


def counts(m, x):
    m.calls += 1
    return x * 2 if m.calls > 3 else x + 1


def appends(m, x):
    m.history.append(x + 1)
    return sum(m.history)


def remembers_first_input(m, x):
    m.first = x * 1 if m.first is None else m.first
    return x - m.first


def remembers_last_input(m, x):
    last, m.first = m.first, x * 1
    return x + 0 if last is None else x - last


def differs_at_first(m, x):
    was, m.first = m.first, True
    return x * 2 if was else x * 3


def stateful(function):
    module = Module(function, calls=0, history=[], first=None)
    module.register_buffer("state", torch.zeros(2))
    return module


STATEFUL = [assigns_buffer, writes_buffer, writes_data, keeps_input_in_buffer, counts, appends]
STATEFUL += [remembers_first_input, remembers_last_input, differs_at_first]


@pytest.mark.parametrize("function", STATEFUL)
def test_a_module_that_changes_itself_is_refused_and_left_as_it_was(function):
    state = (module := stateful(function)).state
    with pytest.raises(engine.UnsupportedError, match=r"writes to its own|assigns to a tensor's"):
        loaded(module, torch.ones(2))
    assert (module.calls, module.history, module.first) == (0, [], None)
    assert module.state is state and not state.any()


@pytest.mark.parametrize("function", [f for f in STATEFUL if f is not writes_data])
def test_under_compile_it_runs_as_in_pytorch(function):
    ours, theirs = stateful(function), stateful(function)
    model = compiled(ours, executor="interpreter")
    for _ in range(5):
        check(model, theirs, torch.randn(2))
        torch.testing.assert_close(ours.state, theirs.state)


def test_batch_norm_learns_under_compile():
    ours, theirs = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    model = compiled(ours)
    for _ in range(3):
        check(model, theirs, torch.randn(5, 3))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_global_counter_is_refused_and_put_back():
    def forward(x):
        global CALLS
        CALLS += 1
        return x * CALLS

    with pytest.raises(engine.UnsupportedError, match="writes to its own 'CALLS'"):
        loaded(forward, torch.ones(2))
    assert CALLS == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x * random.random(),
        lambda m, x: x * np.random.rand(),
        lambda m, x: x * next(m.n),
    ],
)
def test_draws_outside_pytorch_are_refused(function):
    with pytest.raises(engine.UnsupportedError, match="draws numbers outside PyTorch"):
        loaded(Module(function, n=itertools.count()), torch.ones(2))


@functools.cache
def ramp(size):
    return torch.arange(size)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_caches_and_kept_results_are_allowed_and_undone():
    def forward(m, x):
        m.table = torch.arange(4.0) if m.table is None else m.table
        m.last = m.layer(x).softmax(-1)
        return m.last * m.table + ramp(4)

    module = Module(forward, table=None, layer=nn.utils.weight_norm(nn.Linear(4, 4)))
    model = loaded(module, x := torch.randn(2, 4))
    assert module.table is None and not hasattr(module, "last")
    assert type(module.layer.weight) is type(ramp(4)) is torch.Tensor
    for _ in range(2):
        check(model, module, x)
        module.layer.weight_g.mul_(2)


def test_loading_draws_nothing_and_keeps_a_profiler():
    state, hook = torch.get_rng_state(), lambda *_: None
    sys.setprofile(hook)
    try:
        loaded(lambda x: x + torch.rand_like(x), torch.empty(2), executor="interpreter")
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    assert torch.equal(state, torch.get_rng_state())
