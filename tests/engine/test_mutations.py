"""A damaged model gives a result or a clear error: never a crash, a hang or a stray exception."""

from tests.engine.mutations import ORIGINAL, outcome, outcomes


def test_the_original_runs():
    assert outcome(ORIGINAL) == "result"


def test_seeded_mutations():
    found = dict(outcomes(250))
    assert {seed: text for seed, text in found.items() if text.startswith("FAULT")} == {}
    assert {"result", "ModelError", "UnsupportedError"} <= set(found.values())
