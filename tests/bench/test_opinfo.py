"""A fixed sample of PyTorch's own operator tests. `python -m bench.opinfo` runs them all."""

import pytest
import torch

from bench import opinfo
from engine.frontends.aten.registry import OPERATORS

SETTINGS = {"device": "cpu", "threads": 1}
#: Some from each file of operators, and some that are decomposed.
DIRECT = """add div.trunc_rounding floor_divide pow atan2 erfinv digamma ge __getitem__ index_put
    scatter_reduce.mean index_reduce.amax masked_scatter searchsorted nonzero var cummax topk median
    logsumexp as_strided unfold slice_scatter roll linspace addbmm einsum fft.irfft2
    nn.functional.avg_pool2d nn.functional.max_pool2d nn.functional.adaptive_avg_pool2d
    nn.functional.conv_transpose2d nn.functional.group_norm nn.functional.interpolate.bicubic
    nn.functional.pad.reflect nn.functional.cross_entropy
    nn.functional.scaled_dot_product_attention nn.functional.grid_sample signal.windows.hamming"""
CASES = [(name, "direct") for name in DIRECT.split()]
CASES += [(name, way) for name in ("squeeze", "split", "mean") for way in ("compile", "load")]


@pytest.fixture(scope="module")
def operators():
    return opinfo.operators()


@pytest.mark.parametrize(("name", "way"), CASES)
def test_an_operator_runs_on_the_engine_as_in_eager_mode(operators, name, way):
    outcome = opinfo.check(name, operators[name], way, 3, **SETTINGS)
    assert (outcome.kind, outcome.wrong, outcome.reasons) == ("whole", [], [])


def test_what_is_left_to_pytorch_and_what_is_wrong_are_told(operators, monkeypatch, tmp_path):
    outcome = opinfo.check("linalg.inv", operators["linalg.inv"], "direct", 2, **SETTINGS)
    assert outcome.kind == "left" and "linalg_inv_ex" in outcome.reasons[0]
    monkeypatch.setitem(OPERATORS, "sin", OPERATORS["cos"])
    outcome = opinfo.check("sin", operators["sin"], "direct", 1, cache_dir=tmp_path, **SETTINGS)
    assert outcome.kind == "wrong" and str(torch.float32) in outcome.wrong[0]
