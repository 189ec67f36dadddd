"""How the operators that the engine lacks become others: by PyTorch's rules, and a few more."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table
from torch._decomp.decompositions import upsample_compute_output_size
from torch._meta_registrations import calc_conv_nd_return_shape
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

#: These run in place of their operators, views and writes and all. NotImplemented declines.
REWRITES: dict[Any, Callable[..., Any]] = {}
#: These only give the shapes of results, where PyTorch's way to find them would fix a size.
SHAPES: dict[Any, Callable[..., Any]] = {}
#: Decompositions that PyTorch lacks.
_OWN: dict[Any, Callable[..., Any]] = {}


def _register(table: dict[Any, Any], *operators: Any) -> Callable[[Any], Any]:
    return lambda function: table.update(dict.fromkeys(operators, function)) or function


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """For an operator that has a kernel of its own."""
    found: Callable[..., Any] | None = _OWN.get(operator) or decomposition_table.get(operator)
    return found


@cache
def is_composite(operator: Any) -> bool:
    """Whether eager mode itself runs it as other operators."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    return bool(torch._C._dispatch_has_kernel(name) and has(name, _COMPOSITE))


@cache
def out_of_place(operator: Any) -> Any:
    """`add` for `add_` or `add.out`; None if no operator only returns what this one writes."""
    schema = operator._schema
    space, _, name = schema.name.partition("::")
    outs = [formal for formal in schema.arguments if formal.is_out]
    written = [formal for formal in schema.arguments if formal.is_write]
    if space != "aten" or written != (outs or schema.arguments[:1]):
        return None
    if not outs:
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")

    def formals(schema: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in schema.arguments if not each.is_out]

    packets = (getattr(aten, each, None) for each in (name, f"{name}_functional"))
    for other in (getattr(p, overload) for p in packets if p for overload in p.overloads()):
        if not other._schema.is_mutable and formals(other._schema) == formals(schema):
            return other
    return None


@_register(REWRITES, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: Any, dims: int | Sequence[int] | None = None) -> Any:
    """PyTorch's own takes a symbolic size not to be 1, with no guard."""
    asked = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    ones = [dim for dim in asked if x.dim() and x.shape[dim] == 1]
    return NotImplemented if ones == dims else aten.squeeze.dims(x, ones)


@_register(REWRITES, aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def _split_with_sizes(x: Any, sizes: Sequence[Any], dim: int = 0) -> list[Any]:
    torch._check(sum(sizes) == x.shape[dim], lambda: "the sizes of a split do not add up")
    starts = [sum(sizes[:n]) for n in range(len(sizes))]
    return [aten.slice(x, dim, start, start + size) for start, size in zip(starts, sizes)]


@_register(REWRITES, aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Any, size: Any, dim: int = 0) -> Any:
    count = int(max((x.shape[dim] + size - 1) // size, 1)) if size else 1
    return _split_with_sizes(x, [size] * (count - 1) + [x.shape[dim] - size * (count - 1)], dim)


@_register(REWRITES, aten.unbind.int)
def _unbind(x: Any, dim: int = 0) -> list[Any]:
    return [x.select(dim, n) for n in range(x.shape[dim])]


@_register(REWRITES, aten.dropout.default)
def _dropout(x: Any, p: float, train: bool) -> Any:
    return aten.native_dropout(x, p, True)[0] if train and p else x


@_register(REWRITES, aten.rrelu_with_noise.default)
def _rrelu(
    x: Any, noise: Any, low: float = 1 / 8, high: float = 1 / 3, train: bool = False, *_: Any
) -> Any:
    return NotImplemented if train else F.leaky_relu(x, (low + high) / 2)


@_register(REWRITES, aten.masked_select.default)
def _masked_select(x: Any, mask: Any) -> Any:
    """PyTorch's own bound on the count forgets that `x` may be broadcast."""
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@_register(REWRITES, aten.one_hot.default)
def _one_hot(x: Any, classes: int = -1) -> Any:
    classes = x.max().item() + 1 if classes == -1 else classes
    torch._assert_async(((x >= 0) & (x < classes)).all(), "a class is out of range")
    return (x.unsqueeze(-1) == torch.arange(classes, device=x.device)).long()


@_register(REWRITES, aten.bernoulli_.float, aten.bernoulli_.Tensor)
def _bernoulli(x: Any, p: Any = 0.5, generator: Any = None) -> Any:
    chances = torch.empty_like(x, dtype=torch.float64).fill_(p) if isinstance(p, float) else p
    return x.copy_(torch.bernoulli(chances.expand_as(x), generator=generator))


@_register(REWRITES, aten.native_batch_norm.default)
def _native_batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *numbers: float
) -> Any:
    """Its schema does not say that it writes to the running statistics."""
    if not training:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, *numbers)
    learn = decomposition_table[aten._native_batch_norm_legit.default]
    return learn(x, weight, bias, mean, variance, training, *numbers)


@_register(REWRITES, aten.batch_norm.default, aten.cudnn_batch_norm.default)
def _batch_norm(x: Any, *args: Any) -> Any:
    """The first has one more argument, and the second one more result."""
    results = _native_batch_norm(x, *args[:7])
    return results[0] if len(args) > 7 else (*results, x.new_empty(0, dtype=torch.uint8))


@_register(REWRITES, aten.scaled_dot_product_attention.default)
def _attention(
    q: Any, k: Any, v: Any, mask: Any = None, dropout: float = 0, causal: bool = False, **more: Any
) -> Any:
    if not dropout:
        return NotImplemented
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
    return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, causal, **more)[0]


@_register(SHAPES, aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def _recurrent(x: Any, initial: Any, *settings: Any) -> Any:
    *_, bidirectional, batch_first = settings
    states = [initial] if torch.is_tensor(initial) else initial
    steps = x.transpose(0, 1) if batch_first else x
    y = x.new_empty(*steps.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    return y.transpose(0, 1) if batch_first else y, *(x.new_empty(s.shape) for s in states)


@_register(SHAPES, aten.convolution.default)
def _convolution(x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    """PyTorch's own chooses one of its libraries by the sizes, and guards on that choice."""
    *steps, transposed, extra, groups = geometry
    if {x.dtype} != {each.dtype for each in (weight, bias) if each is not None}:
        raise RuntimeError("the input and the weights of a convolution differ in dtype")
    shape = calc_conv_nd_return_shape(
        x, weight, *steps, transposed, groups, extra if transposed else None
    )
    formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    layout = formats.pop() if formats else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _register_upsampling(name: str) -> None:
    operator = getattr(aten, name)

    @_register(REWRITES, operator.vec)
    def with_sizes(x: Any, sizes: Any, *args: Any) -> Any:
        """PyTorch's own rule goes on to gathers, which round bytes in another way."""
        *corners, scales = args
        sizes = upsample_compute_output_size(x.shape, sizes, scales)
        return operator.default(x, sizes, *corners, *(scales or [None] * len(sizes)))


for _name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    _register_upsampling(f"upsample_{_name}")


@_register(_OWN, aten._native_multi_head_attention.default)
def _multi_head_attention(
    q: Any,
    k: Any,
    v: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The fused operator of `nn.MultiheadAttention`. Its mask hides whatever is not zero."""
    q, k, v = (
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((q, k, v), weight.chunk(3), bias.chunk(3))
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_type == 1 else mask
        scores = scores.masked_fill(mask != 0, -torch.inf)
    weights = scores.softmax(-1)
    y = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (weights.mean(1) if average else weights) if need_weights else y.new_empty(0)


@_register(_OWN, aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Any, width: int, heads: int, *args: Any) -> Any:
    """The fused operator of `nn.TransformerEncoderLayer`."""
    projections, (use_gelu, norm_first, epsilon), norms = args[:4], args[4:7], args[7:11]
    first, second, (mask, mask_type, *_) = args[11:13], args[13:15], (*args[15:], None, None)

    def attend(x: Any) -> Any:
        options = mask, False, False, mask_type
        return _multi_head_attention(x, x, x, width, heads, *projections, *options)[0]

    def feed_forward(x: Any) -> Any:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *first)), *second)

    for block, (weight, bias) in zip((attend, feed_forward), (norms[:2], norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, epsilon)
    return x


@_register(REWRITES, aten.embedding_bag.padding_idx, aten.embedding_bag.default)
def _embedding_bag(
    table: Any,
    ids: Any,
    starts: Any,
    scaled: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Any = None,
    has_end: bool = False,
    padding: int | None = None,
) -> Any:
    """Only PyTorch computes the other results, which are for gradients."""
    padding = -1 if padding is None else padding % table.shape[0]
    y, *others = aten._embedding_bag(
        table, ids, starts, False, mode, False, weights, has_end, padding
    )
    bags = torch.searchsorted(
        starts.long(), torch.arange(ids.shape[0], device=ids.device), right=True
    )
    # Bag 0 takes the padding, and the one after the last takes what lies beyond the end.
    bags, rows = bags * (ids != padding), F.embedding(ids, table)
    rows = rows if weights is None else rows * weights[:, None]
    sums = y.new_zeros(starts.shape[0] + 1, y.shape[1])
    sums = (
        sums.index_reduce(0, bags, rows, "mean" if mode == 1 else "amax", include_self=False)
        if mode
        else sums.index_add(0, bags, rows)
    )
    return sums[1 : 1 + y.shape[0]], *others


@_register(_OWN, aten._cdist_forward.default)
def _cdist(a: Any, b: Any, p: float, mode: int | None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@_register(_OWN, aten._pdist_forward.default)
def _pdist(x: Any, p: float = 2) -> Any:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@_register(REWRITES, aten.bilinear.default)
def _bilinear(a: Any, b: Any, weight: Any, bias: Any = None) -> Any:
    halfway = F.linear(b, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    y = (halfway * a.unsqueeze(-2)).sum(-1)
    return y if bias is None else y + bias
