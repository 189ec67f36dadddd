"""The list of operators in the docs."""

from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from engine.frontends.onnx.reference import MISSING, RUNTIME_VERSION, operators_page
from engine.frontends.onnx.registry import OPERATORS, Operator


def test_the_page_is_current():
    page = Path(__file__).parents[4] / "docs" / "operators.md"
    remedy = "run: python -m engine.frontends.onnx.reference > docs/operators.md"
    assert page.read_text("utf-8") == operators_page(), remedy


def test_every_operator_of_onnxruntime_is_served_or_listed_as_missing():
    assert onnxruntime.__version__.startswith(f"{RUNTIME_VERSION}.")
    known = {(schema.domain, schema.name) for schema in get_all_operator_schema()}
    own = {(domain, name) for domain, name in known if not onnx.defs.has(name, domain)}
    # That domain only repeats ONNX's names, and the page refuses it as a whole.
    missing = {key for key in own - OPERATORS.keys() if key[0] != "com.ms.internal.nhwc"}
    assert missing == {(domain, n) for domain, names in MISSING.items() for n in names.split()}


def test_an_operator_that_is_lost_is_listed_as_missing(monkeypatch):
    monkeypatch.delitem(OPERATORS, ("ai.onnx.ml", "Scaler"))
    assert "**Missing** (1): Scaler" in operators_page()


def test_the_operators_of_users_are_left_out(monkeypatch):
    before = operators_page()
    monkeypatch.setitem(
        OPERATORS, ("mine", "Own"), {1: Operator("mine", "Own", 1, abs, False, False)}
    )
    assert operators_page() == before
