"""Writes, views, layouts, draws, and what is left to PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import engine
from tests.engine.pytorch.ways import Module, check, compiled, loaded

both_ways = pytest.mark.parametrize("way", [loaded, compiled])


def through_views(x):
    y = x * 2
    row, turned = y[1], y.t()
    turned[::2].add_(1)
    y.diagonal().zero_()
    y.view(-1)[-1] = 9
    y.unsqueeze_(0).mul_(3)
    return row + 0, turned.sum(0), y


def to_the_input(x):
    before = x.clone()
    x[:, 1] = x[:, 0] * 2
    x.clamp_(min=-0.5)
    return before, x.contiguous().add_(1) * 1


def with_out_and_masks(x):
    y = torch.empty_like(x)
    torch.mul(x, 2, out=y)
    y[y > 0] = 5
    y[torch.tensor([0, 0]), 1:] = 1
    first, second = y.chunk(2, 1)
    first -= second
    count = torch.tensor(0)
    count += (x > 0).sum()
    return y.to(torch.int32).floor_divide_(2), count


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "sliced": lambda x: torch.cat([x, x], 1)[:, 1:5],
}


@both_ways
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("function", [through_views, to_the_input, with_out_and_masks])
def test_writes_reach_every_alias(way, layout, function):
    if function is through_views and layout == "transposed":
        function = lambda x: through_views(x.contiguous())  # noqa: E731
    model = way(function, torch.randn(3, 4))
    for rows in 3, 5:
        x = torch.randn(rows, 4)
        ours, theirs = (LAYOUTS[layout](x.clone()) for _ in range(2))
        torch.testing.assert_close(model(ours), function(theirs))
        torch.testing.assert_close(ours, theirs)


def test_views_and_strides_outlive_a_graph_break():
    def forward(x):
        y = (x * 2).permute(0, 2, 1)
        row, part, flipped = x[0], y[:, 1:], (x + 1).transpose(0, 2)
        torch._dynamo.graph_break()
        row.zero_()
        torch._dynamo.graph_break()
        part.fill_(3)
        return y, flipped.transpose(0, 2).view(-1)

    ours, theirs = (x := torch.randn(2, 3, 4)).clone(), x.clone()
    torch.testing.assert_close(compiled(forward)(ours), forward(theirs), check_stride=True)
    torch.testing.assert_close(ours, theirs)


@both_ways
def test_an_input_that_is_returned_is_the_callers_own(way):
    forward = lambda x: (x.contiguous(), x[0], x + 1)  # noqa: E731
    whole, row, _ = way(forward, x := torch.ones(2, 3))(x)
    assert whole is x and row.data_ptr() == x.data_ptr()


def test_inputs_that_share_memory(left):
    def forward(a, b):
        a.add_(1)
        return a + b

    ours, theirs = torch.ones(4), torch.ones(4)
    torch.testing.assert_close(
        compiled(forward)(ours[1:], ours[:3]), forward(theirs[1:], theirs[:3])
    )
    assert "shares memory" in left()[0]
    with pytest.raises(engine.UnsupportedError, match="shares memory"):
        loaded(forward, torch.ones(3), torch.ones(3))(ours[1:], ours[:3])


@torch.library.custom_op("tests::doubled", mutates_args=["x"])
def doubled(x: torch.Tensor) -> None:
    x.mul_(2)


def test_an_operator_that_the_engine_lacks_runs_between_its_parts(left):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(x):
        y = first(x)
        doubled(y[0])
        return second(torch.linalg.svdvals(y)[:2].sum() * y)[: x.shape[0] - 1]

    model = compiled(forward)
    for rows in 5, 6:
        check(model, forward, torch.randn(rows, 4))
    assert [line.split()[0] for line in left()] == [
        "tests::doubled.default.in_place",
        "aten._linalg_svd.default",
    ]


def test_arguments_that_an_operator_does_not_take_leave_only_that_one(left):
    def forward(x):
        return F.interpolate(x + 1, scale_factor=2, mode="bilinear") - 1

    check(compiled(forward), forward, torch.randint(0, 200, (1, 3, 4, 4), dtype=torch.uint8))
    assert left() == [
        "aten.upsample_bilinear2d.default runs in PyTorch: only floats are interpolated"
    ]


@both_ways
def test_sizes_that_depend_on_values(way):
    def forward(x):
        kept = x[x > 0]
        return kept * 2, x.nonzero(), torch.arange(x.argmax().item() + 1), x / x.sum().item()

    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        model = way(forward, torch.randn(3, 4))
        for x in torch.randn(3, 4), -torch.rand(2, 5), torch.rand(4, 4):
            check(model, forward, x)


@both_ways
def test_only_one_branch_of_a_cond_runs(way):
    table = torch.randn(3, 2)

    def forward(ids):
        inside, outside = lambda i: table[i] * 2, lambda i: i[:, None].expand(-1, 2) * 1.0
        return torch.cond(ids.max() < 3, inside, outside, (ids,))

    model = way(forward, torch.tensor([0, 1]))
    torch.testing.assert_close(model(torch.tensor([2, 0, 1])), table[[2, 0, 1]] * 2)
    torch.testing.assert_close(model(torch.tensor([7, 0])), torch.tensor([[7.0, 7], [0, 0]]))


@both_ways
def test_complex_numbers(way):
    def forward(x):
        turns = torch.polar(torch.ones(8), torch.arange(8.0))
        rotated = torch.view_as_complex(x.reshape(-1, 8, 2)) * turns
        spectrum = torch.stft(x, 8, window=torch.hann_window(8), return_complex=True)
        return (
            torch.view_as_real(rotated).flatten(1),
            spectrum.abs(),
            torch.fft.ifft(rotated.conj()),
        )

    check(way(forward, x := torch.randn(3, 16)), forward, x)


@both_ways
def test_an_index_out_of_range_is_an_error(way):
    table = nn.Embedding(5, 3)
    model = way(table, torch.tensor([0, 1]))
    for wrong in -1, 5:
        with pytest.raises(engine.RunError, match="out of range"):
            model(torch.tensor([0, wrong]))
    check(model, table, torch.tensor([4, 0]))


@both_ways
def test_dropout_drops_and_a_seed_repeats_the_draws(way):
    def forward(m, x):
        return (
            m.drop(x),
            m.drop(x),
            m.attention(x, x, x, need_weights=False)[0],
            torch.randn_like(x),
        )

    module = Module(forward, drop=nn.Dropout(0.25), attention=nn.MultiheadAttention(64, 2, 0.5))
    model = way(module, x := torch.rand(64, 64) + 1)
    first, again, other = ((torch.manual_seed(seed), model(x))[1] for seed in (1, 1, 2))
    assert all(map(torch.equal, first, again)) and not any(map(torch.equal, first, other))
    assert not any(map(torch.equal, other, model(x)))
    assert not torch.equal(*first[:2])
    torch.testing.assert_close(first[0], x / 0.75 * (first[0] != 0))
    assert 0.22 < (first[0] == 0).float().mean() < 0.28
    assert abs(first[3].mean()) < 0.06 and 0.95 < first[3].std() < 1.05


def test_draws_have_their_distributions():
    def forward(x):
        weights = torch.tensor([1.0, 0, 3])
        return (
            torch.rand_like(x),
            torch.randint(-2, 3, x.shape).float(),
            torch.empty_like(x).uniform_(2, 6),
            torch.empty_like(x).normal_(3, 2),
            torch.empty_like(x).exponential_(4),
            torch.empty_like(x).bernoulli_(0.2),
            torch.bernoulli(x + 0.7),
            torch.randperm(x.shape[0]).float()[:5000] / x.shape[0],
            torch.multinomial(weights, x.shape[0], True).float(),
            torch.multinomial(weights.expand(x.shape[0], 3), 1).float(),
        )

    x = torch.zeros(20_000)
    for got, want in zip(loaded(forward, x)(x), forward(x), strict=True):
        assert abs(got.mean() - want.mean()) < 0.07 * want.std()
        assert abs(got.std() / want.std() - 1) < 0.06


@both_ways
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: torch.div(x, 1000, rounding_mode="trunc"), [1_700_000_123_456_789_123, -7_001]),
        (lambda x: (x // -7, x % -7, x**2, x > 2.5, x / 2), [2**53 + 1, -3, 3]),
        (lambda x: (x.to(torch.uint8) + 200, x.int() * torch.tensor(2**31), x.bool().sum()), [90]),
        (lambda x: (x.half() * torch.tensor(3.0).double(), x.bfloat16() + x.half()), [0.1, 7]),
        (lambda x: (F.logsigmoid(x), F.softplus(x), x.log_softmax(0)), [-200.0, -1, 200]),
        (lambda x: (x.max(), x.argmin(), x.relu(), x.clamp(0, 1), x.sign()), [1, float("nan"), -1]),
        (lambda x: (x // 0.1, x.round(), x.sum(0, dtype=torch.float64)), [1.0, 0.5, 2.5]),
    ],
)
def test_dtypes_and_extremes(way, function, x):
    got, want = way(function, x := torch.tensor(x))(x), function(x)
    torch.testing.assert_close(got, want, equal_nan=True)


@both_ways
def test_autocast_and_the_default_dtype_are_followed(way):
    module = Module(lambda m, x: (m.layer(x), torch.ones(2)), layer=nn.Linear(4, 4))
    check(model := way(module, x := torch.randn(2, 4)), module, x)
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x), module(x), atol=0.02, rtol=0.02)
    torch.set_default_dtype(torch.float64)
    try:
        check(model, module, x)
    finally:
        torch.set_default_dtype(torch.float32)


@both_ways
def test_attention_with_a_row_that_sees_nothing(way):
    def forward(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    q, mask = torch.randn(2, 2, 6, 8), torch.ones(6, 6, dtype=torch.bool).tril(-1)
    check(model := way(forward, q, mask), forward, q, mask)
    q[0, 0, 3, 0] = float("nan")
    assert model(q, mask)[0, 0, 3].isnan().all()


@both_ways
def test_the_stock_transformer_reaches_the_attention_kernel(way):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    module, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 16, 32)
    check(model := way(module, x), module, x)
    check(model, module, torch.randn(3, 5, 32))
    if way is loaded:
        kinds = [kernel.kind for kernel in model._latest.part().model.executable.code.kernels(0)]
        assert kinds.count("attention") == 1


@both_ways
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_stock_transformer_with_padding(way):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1, nn.LayerNorm(16)).eval(), torch.randn(2, 4, 16)
    encoder.norm.bias.normal_()
    padding = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
    model = way(encoder, x, None, padding)
    if way is loaded:
        check(model, encoder, x, None, padding)
    # With every back end, Dynamo keeps the padding that eager mode would set to zero.
    check(model, encoder, x, None, padding.flip(1))
    check(way(layer.eval(), x, None, padding), layer, x, None, padding)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(5, 6, proj_size=3, bias=False),
        lambda: nn.GRU(5, 6, 2),
        lambda: nn.RNN(5, 6, nonlinearity="relu", bidirectional=True),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_are_loops(make):
    model = loaded(module := make().eval(), torch.randn(3, 4, 5))
    for shape in (3, 4, 5), (7, 2, 5), (2, 9, 5):
        check(model, module, torch.randn(shape))
    assert len(model._traces.kept) == 1
