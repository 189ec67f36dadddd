"""Compiles decision trees into tables that a kernel walks without a branch.

Features become integer keys in the order of the floats, so that every kind of test is `key > cut`.
NaN is the least key in one copy of the features and, if any node needs it, the greatest in another.
Branch n keeps copies of its children in the slots 2n and 2n + 1, and a leaf's slot leads to itself,
so every walk takes the same number of steps.
"""

from dataclasses import dataclass

import numpy as np

from devices.kernel.dtypes import F32, I32, I64, Array, DType, limits
from engine import ir
from engine.ir import Dim, Expr, Shape, Value

#: In the order of their codes in TreeEnsemble.
MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(MODES))
#: The most tests on a path from a root to a leaf.
MAX_DEPTH = 4096


@dataclass(frozen=True)
class Forest:
    """Trees as a model gives them. A child or a root is a branch's number, or `~n` for leaf n."""

    roots: Array
    # For each branch:
    features: Array
    modes: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    true_if_missing: Array
    members: dict[int, Array]
    # For each weight; a leaf may have any number of them.
    leaves: Array
    targets: Array
    weights: Array
    leaf_count: int

    def check(self, target_count: int) -> None:
        by_branch = (self.modes, self.thresholds, self.if_true, self.if_false, self.true_if_missing)
        if any(column.shape != self.features.shape for column in by_branch):
            raise ir.invalid("the nodes_* attributes differ in length")
        if not self.leaves.shape == self.targets.shape == self.weights.shape:
            raise ir.invalid("the attributes of the leaves differ in length")
        nodes = np.concatenate([self.roots, self.if_true, self.if_false])
        for what, values, low, high in (
            ("a child or a root", nodes, -self.leaf_count, len(self.features)),
            ("a mode", self.modes, 0, len(MODES)),
            ("a feature", self.features, 0, 1 << 30),
            ("a target or a class", self.targets, 0, target_count),
        ):
            if ((values < low) | (values >= high)).any():
                raise ir.invalid(f"{what} is out of range")


def predict(forest: Forest, x: Value, target_count: int, kind: str) -> Value:
    """`[rows, targets]`: the weights that each row of floats reaches, folded by `kind`."""
    forest.check(target_count)
    width = int(forest.features.max(initial=-1)) + 1
    ir.require(x.shape[1] >= width, "the trees read ", width, " features, and get ", x.shape[1])
    tables = _Tables(_binary_branches(forest, x.dtype, width), forest.roots)
    keys = _keys(x, width, tables.columns)
    nothing = {"add": 0, "min": np.inf, "max": -np.inf}[kind]
    combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[kind]
    rows, trees = x.shape[0], len(forest.roots)

    # The last leaf has no weights. It stands for the slots of branches, and pads lists of trees.
    target_of_tree = tables.only_targets(forest)
    values = np.full(
        (forest.leaf_count + 1, target_count if target_of_tree is None else 1), nothing
    )
    values = values.astype(x.dtype)
    column = forest.targets if target_of_tree is None else np.zeros_like(forest.leaves)
    combine.at(values, (forest.leaves, column), forest.weights.astype(x.dtype))
    by_slot = ir.constant(values[tables.leaf_of_slot])

    if target_of_tree is None:
        roots = ir.constant(tables.root_slots)
        ends = ir.tabulate([rows, trees], lambda i: tables.walk(keys, i[0], roots[i[1]]))

        def weight(row: Dim, target: Dim, tree: Dim) -> Expr:
            return by_slot[tables.slot(ends[row, tree]), target]
    else:
        roots = ir.constant(tables.roots_by_target(target_of_tree, target_count))

        def weight(row: Dim, target: Dim, tree: Dim) -> Expr:
            return by_slot[tables.slot(tables.walk(keys, row, roots[target, tree])), 0]

    def total(i: Shape) -> Expr:
        folded = ir.fold(kind, [roots.shape[-1]], lambda r: weight(i[1], i[0], r[0]))
        return folded if kind == "add" else ir.where(ir.equal(folded, nothing), 0, folded)

    return ir.transpose(ir.tabulate([target_count, rows], total), [1, 0])


def _key_type(dtype: DType) -> DType:
    return I32 if dtype == F32 else I64


def _keys_of(values: Array, dtype: DType) -> Array:
    """Sign and magnitude as two's complement, in which both zeros are one key."""
    with np.errstate(over="ignore"):
        floats = values.astype(dtype)
    magnitudes = np.abs(floats).view(_key_type(dtype)).astype(I64)
    keys: Array = np.where(floats < 0, -magnitudes, magnitudes)
    return keys


def _keys(x: Value, width: int, columns: int) -> Value:
    """`[rows, columns]`, in which the columns from `width` on are the second copy."""
    if not width:
        return ir.full([x.shape[0], 1], 0, _key_type(x.dtype))
    least, greatest = limits(_key_type(x.dtype))

    def key(row: Dim, feature: Dim, missing: int) -> Expr:
        item = x[row, feature]
        magnitude = abs(item).bitcast(_key_type(x.dtype))
        return ir.where(ir.is_nan(item), missing, ir.where(item < 0, -magnitude, magnitude))

    def at(i: Shape) -> Expr:
        return ir.pick(i[1], [width], lambda n: key(i[0], i[1] - n * width, (least, greatest)[n]))

    return ir.tabulate([x.shape[0], columns], at)


@dataclass(frozen=True)
class _Branches:
    columns: Array
    cuts: Array
    children: Array  # [branches, 2]: for keys up to the cut, and for those above
    key_type: DType


def _binary_branches(forest: Forest, dtype: DType, width: int) -> _Branches:
    """Branches keep their numbers. A test for members becomes a search through new branches."""
    modes, true_below = forest.modes, forest.modes <= LT
    cuts = _keys_of(forest.thresholds, dtype) - np.isin(modes, (LT, GTE))
    children = np.stack([forest.if_true, forest.if_false], 1)
    children = np.where(true_below[:, None], children, children[:, ::-1])
    columns = forest.features + width * (forest.true_if_missing != true_below)
    table: list[list[int]] = np.column_stack([columns, cuts, children]).tolist()

    def search(feature: int, edges: list[int], outcomes: list[int]) -> list[int]:
        def child(edges: list[int], outcomes: list[int]) -> int:
            if not edges:
                return outcomes[0]
            table.append(search(feature, edges, outcomes))
            return len(table) - 1

        half = len(edges) // 2
        below = child(edges[:half], outcomes[: half + 1])
        return [feature, edges[half], below, child(edges[half + 1 :], outcomes[half + 1 :])]

    for n in np.flatnonzero((modes >= EQ) | np.isnan(forest.thresholds)).tolist():
        members = forest.members[n] if modes[n] == MEMBER else forest.thresholds[n : n + 1]
        keys = np.unique(_keys_of(members[~np.isnan(members)], dtype)).tolist()
        inside, outside = int(forest.if_true[n]), int(forest.if_false[n])
        if modes[n] == NEQ:
            inside, outside = outside, inside
        missing = int(forest.if_true[n]) if forest.true_if_missing[n] else outside
        edges = [limits(_key_type(dtype))[0], *(edge for key in keys for edge in (key - 1, key))]
        outcomes = [missing, outside, *[inside, outside] * len(keys)]
        skipped = int(missing == outside and len(edges) > 1)
        table[n] = search(int(forest.features[n]), edges[skipped:], outcomes[skipped:])
    whole = np.array(table, I64).reshape(-1, 4)
    return _Branches(whole[:, 0], whole[:, 1], whole[:, 2:], _key_type(dtype))


class _Tables:
    """Slots: two for each branch, one for each root, and a last one that holds no tree."""

    def __init__(self, branches: _Branches, roots: Array) -> None:
        self.branches, self.roots = branches, roots
        self.depth = self._depth()
        nodes = np.concatenate([branches.children.ravel(), roots, [-1]])
        slots, is_leaf = np.arange(len(nodes)), nodes < 0
        self.leaf_of_slot = np.append(np.where(is_leaf, ~nodes, -1)[:-1], -1)
        self.columns = int(branches.columns.max(initial=0)) + 1
        self.column_bits = (self.columns - 1).bit_length()
        self.link_type = I32 if len(nodes) << self.column_bits < 1 << 31 else I64
        self.root_slots = slots[branches.children.size : -1].astype(self.link_type)
        branch = np.where(is_leaf, -1, nodes)
        links = np.where(is_leaf, slots, 2 * nodes) << self.column_bits
        links |= np.append(branches.columns, 0)[branch]
        cuts = np.append(branches.cuts, limits(branches.key_type)[1])[branch]
        # A slot's two numbers lie together, so that a step reads one cache line of the table.
        dtype = np.promote_types(self.link_type, branches.key_type)
        self.records = ir.constant(np.stack([links, cuts], 1), dtype)

    def _depth(self) -> int:
        level = self.roots
        for depth in range(MAX_DEPTH + 1):
            level = np.unique(level[level >= 0])
            if not len(level):
                return depth
            level = self.branches.children[level].ravel()
        raise ir.invalid(f"a tree has a cycle, or is more than {MAX_DEPTH} tests deep")

    def only_targets(self, forest: Forest) -> Array | None:
        """The one target that each tree has weights for, or None if a tree has several."""
        bounds = []
        for combine, start in ((np.minimum, 1 << 62), (np.maximum, 0)):
            # Branches count from the front, and leaves, as `~n`, from the back.
            branch_count = len(self.branches.children)
            bound = np.full(branch_count + forest.leaf_count, start)
            combine.at(bound, ~forest.leaves, forest.targets)
            for _ in range(self.depth):
                below, above = bound[self.branches.children.T]
                bound[:branch_count] = combine(below, above)
            bounds.append(bound[self.roots])
        least, greatest = bounds
        return greatest if (least >= greatest).all() else None

    def roots_by_target(self, target_of_tree: Array, target_count: int) -> Array:
        counts = np.bincount(target_of_tree, minlength=target_count)
        table = np.full((target_count, counts.max()), len(self.leaf_of_slot) - 1, self.link_type)
        filled = np.arange(table.shape[1]) < counts[:, None]
        table[filled] = self.root_slots[np.argsort(target_of_tree, kind="stable")]
        return table

    def slot(self, number: Expr) -> Dim:
        return ir.in_range(number, len(self.leaf_of_slot))

    def walk(self, keys: Value, row: Dim, root: Expr) -> Expr:
        """The slot of the leaf that a row reaches. Tables made here need no checks of indexes."""

        def step(_: Dim, here: Expr) -> Expr:
            link, cut = self.records[self.slot(here), 0], self.records[self.slot(here), 1]
            column = ir.in_range(link & (2**self.column_bits - 1), self.columns)
            above = keys[row, column].cast(cut.dtype) > cut
            return ((link >> self.column_bits) + above.cast(link.dtype)).cast(here.dtype)

        return ir.iterate(self.depth, root, step) if self.depth else root
