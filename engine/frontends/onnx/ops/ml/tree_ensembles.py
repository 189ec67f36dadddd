"""The tree ensembles of ai.onnx.ml: reads their attributes into a forest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from devices.kernel.dtypes import BOOL, F32, F64, I64, Array
from engine import ir
from engine.frontends.onnx.ops.ml.features import DOMAIN, as_rows
from engine.frontends.onnx.ops.ml.linear_and_svm import (
    TRANSFORMS,
    best_labels,
    both_classes,
    label_table,
    transformed,
)
from engine.frontends.onnx.ops.ml.tree_tables import MEMBER, MODES, Forest, predict
from engine.frontends.onnx.registry import operator
from engine.ir import Value

#: In the order of their codes in TreeEnsemble.
_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}


def _integers(attributes: Mapping[str, Any], name: str) -> Array:
    return np.array(attributes.get(name, ()), I64)


def _floats(attributes: Mapping[str, Any], name: str) -> Array:
    return np.array(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), F64).ravel()


def _true_if_missing(attributes: Mapping[str, Any], count: int) -> Array:
    return np.array(attributes.get("nodes_missing_value_tracks_true") or [0] * count, BOOL)


def _forest_by_ids(attributes: Mapping[str, Any], prefix: str) -> Forest:
    """From the older encoding, in which a node is named by its tree and its id in that tree."""
    names = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    trees, ids, features, if_true, if_false = (_integers(attributes, f"nodes_{n}") for n in names)
    codes = {f"BRANCH_{mode}": code for code, mode in enumerate(MODES[:MEMBER])} | {"LEAF": -1}
    modes = np.array([codes.get(m, len(MODES)) for m in attributes.get("nodes_modes", ())], I64)
    thresholds = _floats(attributes, "nodes_values")
    missing = _true_if_missing(attributes, len(ids))
    if any(
        len(c) != len(ids) for c in (trees, features, if_true, if_false, modes, thresholds, missing)
    ):
        raise ir.invalid("the nodes_* attributes differ in length")
    branch = modes >= 0
    numbers = np.where(branch, np.cumsum(branch) - 1, -np.cumsum(~branch, dtype=I64))
    number_of = dict(zip(zip(trees.tolist(), ids.tolist()), numbers.tolist()))
    if len(number_of) < len(ids):
        raise ir.invalid("two nodes of a tree have the same id")

    def find(trees: Array, ids: Array) -> Array:
        try:
            names = zip(trees.tolist(), ids.tolist(), strict=True)
            return np.array([number_of[name] for name in names], I64)
        except KeyError as error:
            raise ir.invalid(f"there is no node with the tree and id {error}") from None

    owners = find(*(_integers(attributes, f"{prefix}_{name}") for name in names[:2]))
    targets = _integers(attributes, f"{prefix}_ids")
    weights = _floats(attributes, f"{prefix}_weights")
    on_leaf = owners < 0  # some converters also give weights to branches, which mean nothing
    return Forest(
        roots=numbers[np.sort(np.unique(trees, return_index=True)[1])],
        features=features[branch],
        modes=modes[branch],
        thresholds=thresholds[branch],
        if_true=find(trees[branch], if_true[branch]),
        if_false=find(trees[branch], if_false[branch]),
        true_if_missing=missing[branch],
        members={},
        leaves=~owners[on_leaf],
        targets=targets[on_leaf],
        weights=weights[on_leaf],
        leaf_count=int((~branch).sum()),
    )


def _scores(forest: Forest, x: Value, targets: int, aggregate: str, base: Array) -> Value:
    if aggregate not in _AGGREGATES:
        raise ir.invalid(f"aggregate_function must be one of {', '.join(_AGGREGATES)}")
    if targets < 1 or len(base) not in (0, 1, targets):
        raise ir.invalid(f"it has {targets} targets and {len(base)} base values")
    rows = as_rows(x if x.dtype == F64 else x.cast(F32))
    scores = predict(forest, rows, targets, _AGGREGATES[aggregate])
    if aggregate == "AVERAGE":
        scores /= max(len(forest.roots), 1)
    return scores + ir.constant(base, scores.dtype) if len(base) else scores


@operator("TreeEnsembleRegressor", domain=DOMAIN)
def tree_ensemble_regressor(
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Value:
    forest, base = _forest_by_ids(attributes, "target"), _floats(attributes, "base_values")
    scores = _scores(forest, x, n_targets, aggregate_function, base)
    return transformed(scores, post_transform).cast(F32)


@operator("TreeEnsembleClassifier", domain=DOMAIN)
def tree_ensemble_classifier(
    x: Value,
    *,
    classlabels_int64s: tuple[int, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> list[Value]:
    labels = label_table(classlabels_int64s, classlabels_strings)
    forest, base = _forest_by_ids(attributes, "class"), _floats(attributes, "base_values")
    if len(labels) == 2 and len(np.unique(forest.targets)) == 1:
        # The weights score the second class, whichever they name: as a probability or a margin.
        single = replace(forest, targets=np.zeros_like(forest.targets))
        second = _scores(single, x, 1, "SUM", base[-1:])
        if post_transform in ("NONE", "PROBIT") and (forest.weights >= 0).all():
            scores = ir.concat([1 - second, second], 1)
        else:
            scores = both_classes(second)
    else:
        scores = _scores(forest, x, len(labels), "SUM", base)
    return [best_labels(scores, labels), transformed(scores, post_transform).cast(F32)]


@operator("TreeEnsemble", since=5, domain=DOMAIN)
def tree_ensemble(
    x: Value,
    *,
    nodes_modes: Array,
    nodes_splits: Array,
    leaf_weights: Array,
    membership_values: Array | None = None,
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **attributes: Any,
) -> Value:
    def children(side: str) -> Array:
        ids = _integers(attributes, f"nodes_{side}nodeids")
        if (ids < 0).any():
            raise ir.invalid("a child is negative")
        return np.where(_integers(attributes, f"nodes_{side}leafs"), ~ids, ids)

    if aggregate_function not in range(len(_AGGREGATES)) or post_transform not in range(5):
        raise ir.invalid("aggregate_function must be 0 to 3, and post_transform 0 to 4")
    listed = np.zeros(0) if membership_values is None else membership_values.astype(F64)
    sets, testers = np.split(listed, np.flatnonzero(np.isnan(listed))), nodes_modes == MEMBER
    if len(sets) < testers.sum():
        raise ir.invalid("membership_values has fewer sets than there are nodes that test one")
    forest = Forest(
        roots=_integers(attributes, "tree_roots"),
        features=_integers(attributes, "nodes_featureids"),
        modes=nodes_modes.astype(I64),
        thresholds=nodes_splits.astype(F64),
        if_true=children("true"),
        if_false=children("false"),
        true_if_missing=_true_if_missing(attributes, len(nodes_modes)),
        members=dict(zip(np.flatnonzero(testers).tolist(), sets)),
        leaves=np.arange(len(leaf_weights)),
        targets=_integers(attributes, "leaf_targetids"),
        weights=leaf_weights.astype(F64),
        leaf_count=len(leaf_weights),
    )
    scores = _scores(forest, x, n_targets, list(_AGGREGATES)[aggregate_function], np.zeros(0))
    return transformed(scores, TRANSFORMS[post_transform]).cast(x.dtype)
