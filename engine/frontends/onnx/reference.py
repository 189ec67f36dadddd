"""Writes the list of operators: `python -m engine.frontends.onnx.reference > docs/operators.md`."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import onnx

from engine.frontends.common.fourier import MAX_LENGTH
from engine.frontends.onnx.ops.ml.tree_tables import MAX_DEPTH
from engine.frontends.onnx.ops.standard.nn.detection import MOST_SAMPLES
from engine.frontends.onnx.registry import OPERATORS, Operator
from engine.ir.sizes import MAX_RANK, MOST_SIZES
from engine.ir.tracer import FOLD_FREELY

#: The oldest opset of the standard domain that the list covers.
OLDEST_OPSET = 7
#: The version of ONNX Runtime that the list covers, and its own operators that are not served.
RUNTIME_VERSION = "1.32"
MISSING = {
    "": """
        DisentangledAttention_TRT EfficientNMS_TRT GRUUnit GivenTensorFill
        MultilevelCropAndResize_TRT PyramidROIAlign_TRT
    """,
    "com.microsoft": """
        AttnLSTM BeamSearch BiasDropout BifurcationDetector BitmaskBiasDropout BitmaskDropout
        BranchwiseRMSNorm ComplexMul ComplexMulConj ConvStateReplay CropAndResize DecoderAttention
        DequantizeBFP DynamicSparseAttention EPContext EngramGate GatedDeltaNetStateReplay
        GatherPacked GemmFloat8 GreedySearch HyperConnectionLowRankMix HyperConnectionPostMix
        HyperConnectionPreMix Inverse Irfft IsAllFinite LongformerAttention Mamba2Verify MatMulFpQ4
        MatMulPacked MaxpoolWithMask MoEGroupRouter MoEPacked MulInteger NGramHashMapping
        NGramRepeatBlock PackedSparseAttentionIndexer PackedSparseAttentionIndexerMerge
        QOrderedLongformerAttention QuantizeBFP RMSNormRotary ReduceSumInteger Rfft RouterGateUpProj
        SampleOp Sampling ScaledSiLU Snpe SparseAttentionIndexer SparsePagedAttention
        SparseToDenseMatMul SpeculativePrefixCommit TorchEmbedding VarlenNGramHashMapping
        WhisperBeamSearch WordConvEmbedding
    """,
    "com.microsoft.nchwc": """
        AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample
    """,
}

_INTRODUCTION = f"""\
# Operators

Generated from the registry, for opsets {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} and the operators of ONNX Runtime {RUNTIME_VERSION}, by
`python -m engine.frontends.onnx.reference > docs/operators.md`. You can
[add an operator](extending.md#an-operator) from Python.

| Kind | Meaning |
|---|---|
| Compiled | Written over the primitives, so it runs as generated code on every device. |
| Host functions | Python code on the host; a device copies its tensors there and back. The lookups of `ai.onnx.ml` need it only for strings. |
| Function bodies | Expanded into other operators by ONNX's own definition, and then compiled. |
| Missing | Refused when a model is loaded. |

A number after a name is the first opset that is served, where ONNX defines earlier ones.
"""  # noqa: E501
_NOTES = f"""\
## What ONNX leaves open

- Max, Min, their reductions and MaxPool keep NaN. TopK and Unique sort it last; ArgMax and ArgMin
  pick it.
- An index out of range and an integer divisor of zero are errors that name the node. Integers wrap.
- Scatters apply their updates in order, so the last of several writes to one element stays.
- float16 and bfloat16 are computed in float32, and stay so from node to node. They are rounded in an
  output, by a Cast, and where the last bit decides, as in a comparison or Floor. So a sum that would
  overflow on the way does not. The narrower floats are rounded after each node.
- MatMulNBits rounds its rows to bytes only with `accuracy_level` 4, and only on the CPU.
- Products of quantised bytes never saturate. A requantised result may be one step from that of the
  written order of operations, since the scales are multiplied together first.
- A random operator with a `seed` draws anew each time. Every load repeats that series.
- A constant of more than {FOLD_FREELY:,} elements is folded only if it is at most four times the
  size of its operands. One that is dequantised is never folded.

## ONNX Runtime's operators

Models from its quantiser, its optimisers and its GenAI builder load, with these exceptions:

| Refused | Instead |
|---|---|
| `com.microsoft.nchwc` and `com.ms.internal.nhwc`, whose layouts belong to one machine | Save the optimised model at the level `ORT_ENABLE_EXTENDED` |
| BeamSearch, GreedySearch, Sampling and WhisperBeamSearch | Export the decoder alone, and [generate](generation.md) with it |
| MatMulNBits and QMoE with weights prepacked for CUDA | Export with `weights_prepacked` 0. QMoE's default of -1 is read as the CPU reads it, unpacked. |
| QMoE with 8-bit activations; PagedAttention with a float4 cache | |
| The tiled orders of the QOrdered operators, and QOrderedAttention's `past` | |
| CausalConvWithState with `ndim` above 1, or the attributes that only CUDA has | |
| CDist with a metric other than `euclidean` or `sqeuclidean` | |

- MoE and QMoE compute only the chosen experts, from weights that stay in their format. A step of
  decoding computes no more; a prompt's rows are padded to whole tiles for each expert.
- QMoE normalises the chosen experts' weights unless it has `router_weights`, as ONNX Runtime does on
  the CPU. Like MatMulNBits, it rounds its rows to bytes only with `accuracy_level` 4.
- On a first prompt, GroupQueryAttention reads only the first of `position_ids`, and counts on from it.
- A cache with `past_sequence_length` is returned with zeros after its last token. PagedAttention returns
  new caches, and leaves those that it was given as they were.
- SparseAttention masks the blocks that its layout leaves out, so it takes as long as dense attention.

## Limits

Those on a model as a whole are in [the API's page](api.md#limits-on-a-model).

| What | Limit |
|---|---|
| Axes of a tensor | {MAX_RANK} |
| Elements of a tensor that is read as sizes | {MOST_SIZES:,} |
| Points of a DFT or an STFT | {MAX_LENGTH:,} |
| Samples along one side of a bin of RoiAlign | {MOST_SAMPLES:,} |
| Depth of a decision tree | {MAX_DEPTH:,} |

## How they are checked

| Check | Command |
|---|---|
| ONNX's own tests, less those in `tests/engine/frontends/onnx/known_failures.toml` | `pytest tests/engine/frontends/onnx/test_conformance.py` |
| ONNX Runtime's operators, alone and in what its tools write, and the list of those that are missing | `pytest tests/engine/frontends/onnx --ignore tests/engine/frontends/onnx/test_conformance.py` |
| Random graphs against ONNX's reference evaluator and ONNX Runtime | `python -m tests.engine.random_graphs 5000` |
| Compile time of long chains | `python -m bench.chains` |
"""  # noqa: E501


def _built_in(domain: str, name: str) -> list[Operator]:
    versions = OPERATORS.get((domain, name), {}).values()
    return [version for version in versions if version.built_in]


def _entry(domain: str, name: str, schemas: list[Any]) -> tuple[str, str]:
    """The kind of an operator, and its text in the list."""
    operators = _built_in(domain, name)
    served = [operator.since for operator in operators]
    for schema in schemas:
        served += schema.function_opset_versions + schema.context_dependent_function_opset_versions
    if not served:
        return "Missing", name
    defined = min((schema.since_version for schema in schemas), default=min(served))
    whole = min(served) <= max(defined, 1 if domain else OLDEST_OPSET)
    kind = "Compiled" if operators else "Function bodies"
    if any(operator.on_host for operator in operators):
        kind = "Host functions"
    return kind, name if whole else f"{name} ({min(served)})"


def _section(domain: str, entries: Iterable[tuple[str, str]]) -> str:
    names = defaultdict(list)
    for kind, text in entries:
        names[kind].append(text)
    parts = [f"## `{domain or 'ai.onnx'}`"]
    for kind in ("Compiled", "Host functions", "Function bodies", "Missing"):
        if names[kind]:
            parts.append(
                textwrap.fill(f"**{kind}** ({len(names[kind])}): {', '.join(names[kind])}", 100)
            )
    return "\n\n".join(parts) + "\n"


def operators_page() -> str:
    """Operators that a user has registered are left out."""
    schemas: dict[tuple[str, str], list[Any]] = {key: [] for key in OPERATORS if _built_in(*key)}
    schemas |= {(domain, name): [] for domain, names in MISSING.items() for name in names.split()}
    for schema in onnx.defs.get_all_schemas_with_history():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    entries = defaultdict(list)
    for domain, name in sorted(schemas):
        entries[domain].append(_entry(domain, name, schemas[domain, name]))
    return "\n".join([_INTRODUCTION, *(_section(*item) for item in entries.items()), _NOTES])


if __name__ == "__main__":
    print(operators_page(), end="")
