"""No write to a weight goes unseen, however it is held and however it is made."""

import time

import numpy as np
import pytest
import torch
from torch import nn

from devices.system import clean_pages
from devices.system.files import timestamps_every_write
from engine.pytorch import programs, weights
from tests.engine.pytorch.ways import Module, check, compiled, loaded


def through_data(layer, _):
    return layer.weight.data


def older_numpy_view(layer, _):
    return layer.weight.detach().numpy()


def older_dlpack_view(layer, _):
    return np.from_dlpack(layer.weight.detach())


def owned_by_numpy(layer, _):
    layer.weight.data = torch.from_numpy(array := layer.weight.detach().numpy().copy())
    return array


def mapped(layer, folder):
    torch.save(layer.state_dict(), folder / "weights.pt")
    layer.load_state_dict(torch.load(folder / "weights.pt", mmap=True), assign=True)
    return None


def shared(layer, _):
    layer.share_memory()


def part_of_a_flat_tensor(layer, _):
    flat = torch.randn(layer.weight.numel() + 8)
    layer.weight.data = flat[8:].view_as(layer.weight)
    return flat[8:].view_as(layer.weight)


HOLDERS = [older_numpy_view, older_dlpack_view, owned_by_numpy, mapped, shared]


@pytest.mark.parametrize("way", [loaded, compiled])
@pytest.mark.parametrize("hold", [through_data, part_of_a_flat_tensor, *HOLDERS])
@pytest.mark.parametrize("is_filter", [False, True])
def test_a_write_to_one_element_is_seen(way, hold, is_filter, tmp_path):
    layer = nn.Conv1d(48, 40, 1) if is_filter else nn.Linear(48, 40)
    x, handle = torch.randn(48, 48), hold(layer, tmp_path)
    check(model := way(layer, x), layer, x)
    for value in 5, -7:
        (layer.weight.data if handle is None else handle)[23, 17] = value
        check(model, layer, x)


@pytest.mark.parametrize("rows", [1, 5, 6, 40])
def test_weights_that_are_read_in_each_call_serve_few_rows_and_many(rows):
    layer = nn.Linear(48, 40).share_memory()
    check(loaded(layer, torch.randn(2, 48)), layer, torch.randn(rows, 48))


@pytest.mark.parametrize("write", ["data", "numpy", "file", "mapping of the file"])
def test_a_mapped_checkpoint_is_compiled_in_until_it_is_written_to(write, tmp_path, monkeypatch):
    monkeypatch.setattr(clean_pages, "SETTLED_NS", 0)
    layer, x, path = nn.Linear(480, 40), torch.randn(2, 480), tmp_path / "weights.pt"
    mapped(layer, tmp_path)
    with path.open("rb") as file:
        if not timestamps_every_write(file.fileno()):
            pytest.skip("this file system does not show every write")
    view, other = layer.weight.detach().numpy(), np.memmap(path)
    place = path.read_bytes().index(view[23].tobytes())
    other[place] += 0  # Its page is now dirty, so that a write to it would not fault.
    time.sleep(0.02)
    check(model := loaded(layer, x), layer, x)
    assert not model._latest.program._compiled[0].live
    before = layer(x)
    if write == "file":
        with path.open("r+b") as file:
            file.seek(place)
            file.write(np.float32(5).tobytes())
    else:
        own = other[place : place + 4].view(np.float32)
        {"data": layer.weight.data[23], "numpy": view[23]}.get(write, own)[0] = 5
    assert not torch.equal(layer(x), before)
    check(model, layer, x)


def test_a_view_that_numpy_gets_after_the_load_is_seen():
    layer, x = nn.Linear(48, 40), torch.randn(2, 48)
    model = loaded(layer, x)
    view = layer.weight.detach().numpy()
    check(model, layer, x)
    view[23, 17] = 5
    check(model, layer, x)


def test_one_model_does_not_hide_a_write_from_another():
    layer, x = nn.Linear(48, 40), torch.randn(2, 48)
    models = loaded(layer, x), loaded(layer, x)
    layer.weight.data[23, 17] = 5
    for model in models:
        check(model, layer, x)


@pytest.mark.parametrize("way", [loaded, compiled])
def test_another_view_of_the_same_memory_or_another_dtype_is_seen(way):
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    check(model := way(layer, x), layer, x)
    layer.weight.data = layer.weight.data.t()
    check(model, layer, x)
    check(model, layer.double(), x.double())


def test_unchanged_weights_are_neither_hashed_nor_compiled_again(monkeypatch):
    layer, x = nn.Linear(48, 40), torch.randn(2, 48)
    model = loaded(layer, x)
    assert not model._latest.program._compiled[0].live
    monkeypatch.delattr(programs, "AtenSource")
    layer.weight.data_ptr()  # This might have been a write, so the weight is hashed once.
    check(model, layer, x)
    monkeypatch.delattr(weights, "checksum")
    check(model, layer, x)


def test_weights_that_keep_changing_stop_being_compiled_in(monkeypatch):
    layer, x = nn.Linear(48, 40), torch.randn(2, 48)
    model = loaded(layer, x)
    for step in range(5):
        layer.weight.add_(1)
        check(model, layer, x)
        if step == 1:
            monkeypatch.delattr(programs, "AtenSource")


@pytest.mark.parametrize("way", [loaded, compiled])
def test_results_never_share_memory_with_the_engine(way):
    module = Module(
        lambda m, x: (m.w * 1, x + 0, x + 0, torch.ones(3)), w=nn.Parameter(torch.ones(3))
    )
    model, x = way(module, torch.ones(3)), torch.ones(3)
    for _ in range(2):
        check(model, module, x)
        results = model(x)
        assert len({each.data_ptr() for each in (*results, x, module.w)}) == 6
        for result in results:
            result.fill_(7)
