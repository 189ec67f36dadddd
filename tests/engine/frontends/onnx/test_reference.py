"""The list of operators in the docs."""

from pathlib import Path

from engine.frontends.onnx.reference import operators_page
from engine.frontends.onnx.registry import OPERATORS, Operator


def test_the_page_is_current():
    page = Path(__file__).parents[4] / "docs" / "operators.md"
    remedy = "run: python -m engine.frontends.onnx.reference > docs/operators.md"
    assert page.read_text() == operators_page(), remedy


def test_an_operator_that_is_lost_is_listed_as_missing(monkeypatch):
    monkeypatch.delitem(OPERATORS, ("ai.onnx.ml", "Scaler"))
    assert "**Missing** (1): Scaler" in operators_page()


def test_the_operators_of_users_are_left_out(monkeypatch):
    before = operators_page()
    monkeypatch.setitem(
        OPERATORS, ("mine", "Own"), {1: Operator("mine", "Own", 1, abs, False, False)}
    )
    assert operators_page() == before
