"""What a caller may pass to a model, and what comes back."""

import numpy as np
import pytest

import engine
from tests.engine.samples import (
    VOCABULARY,
    assert_close,
    dense,
    dense_answer,
    normal,
    proto,
    tokens,
    transformer,
    transformer_answer,
)

X = normal(4, 24)


@pytest.fixture(scope="module", params=["interpreter", "vm"])
def load(request):
    return lambda model: engine.load(model, device="cpu", executor=request.param)


def misaligned(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    copy[...] = array
    return copy


class Foreign:
    """An array of another library, which offers only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


FORMS = {
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned": misaligned,
    "subclass": np.ma.array,
    "lists": np.ndarray.tolist,
    "dlpack": Foreign,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_array_gives_the_same_answer(load, form):
    model = load(dense())
    for _ in range(2):  # The second call meets whatever the first remembered.
        assert_close(model(x=X)["y"], dense_answer(X))
        assert_close(model(x=FORMS[form](X))["y"], dense_answer(X))


def test_broadcast_and_empty_arrays(load):
    model = load(dense())
    for x in np.broadcast_to(X[0], X.shape), X[:0]:
        assert_close(model(x=x)["y"], dense_answer(x))


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, r"missing input: 'x' \(float32\[N, 24\]\)"),
        ({"xx": X}, "unknown input 'xx'; did you mean 'x'"),
        ({"x": X, "other": X}, "unknown input 'other'; the inputs are: 'x'"),
        ({"x": X.astype(float)}, r"'x': expected float32\[N, 24\], got float64\[4, 24\]"),
        ({"x": X.view(np.int32)}, "the dtype differs"),
        ({"x": X[0]}, "the rank must be 2"),
        ({"x": X[:, :23].copy()}, "axis 1 must have size 24"),
        ({"x": None}, "got None"),
        ({"x": "text"}, "'text', which is not a number"),
        ({"x": [[1.5, "N/A"]]}, "'N/A', which is not a number"),
        ({"x": [[1.5, None]]}, "None, which is not a number"),
        ({"x": [[1j]]}, "complex numbers"),
        ({"x": {"a": 1}}, "got dict"),
        ({"x": [[1.0] * 24, [1.0]]}, "lists of unequal lengths"),
        (X, "give inputs by name"),
    ],
)
def test_a_wrong_input_is_named_and_the_model_still_works(load, feed, message):
    model = load(dense())
    model(x=X)
    with pytest.raises(engine.InputError, match=message):
        model(feed)
    assert_close(model(x=X)["y"], dense_answer(X))


def test_python_numbers_take_the_dtype_only_if_they_fit(load):
    model = load(proto("g (uint8[N] x) => (uint8[N] y) { y = Add(x, x) }"))
    assert model(x=[1, 2.0])["y"].tolist() == [2, 4]
    for numbers in [256], [-1], [0.5], [float("nan")], [1 << 70]:
        with pytest.raises(engine.InputError, match="'x'"):
            model(x=numbers)


def test_text_may_be_any_kind_of_string(load):
    model = load(proto("g (string[N] x) => (string[N] y) { y = StringConcat(x, x) }"))
    for x in ["é", "b"], np.array(["é", "b"]), np.array(["é".encode(), b"b"]):
        assert model(x=x)["y"].tolist() == ["éé", "bb"]
    with pytest.raises(engine.InputError, match="not UTF-8"):
        model(x=[b"\xff"])
    with pytest.raises(engine.InputError, match="an element of type int"):
        model(x=["a", 1])


@pytest.mark.parametrize("token", [VOCABULARY, -VOCABULARY - 1, 1 << 62, -(1 << 63)])
def test_a_token_out_of_range_raises(load, token):
    model, feed = load(transformer()), tokens(2, 5)
    with pytest.raises(engine.RunError, match=r'node "e" \(Gather\).*out of range'):
        model(feed, ids=np.full((2, 5), token))
    assert_close(model(feed)["y"], transformer_answer(feed))


def test_sizes_that_do_not_fit_together_name_the_node(load):
    model, feed = load(transformer()), tokens(2, 5)
    with pytest.raises(engine.ShapeError, match=r'node "t" \(Add\)'):
        model(feed, mask=np.ones((2, 4), np.int64))
    assert_close(model(feed)["y"], transformer_answer(feed))


def test_sizes_of_one_name_may_differ_where_they_broadcast(load):
    model = load(proto("g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }"))
    for sizes in (3, 3), (3, 1), (1, 3), (3, 3):
        a, b = normal(sizes[0]), normal(sizes[1], seed=1)
        assert_close(model(a=a, b=b)["y"], a + b)


def test_an_input_with_no_declared_rank_may_have_any(load):
    model = load(proto("g (float[] x) => (float[] y) { y = Neg(x) }"))
    for x in normal(3), normal(2, 3), np.array(2, np.float32), normal(4):
        assert_close(model(x=x)["y"], np.asarray(-x))


def test_outputs_belong_to_the_caller(load):
    text = """g (float[N] x) => (float[N] same, float[2] fixed, float[N] y, float[N] again)
        <float[2] c = {1, 2}> {
        same = Identity(x)  fixed = Identity(c)  y = Neg(x)  again = Neg(x) }"""
    model, x = load(proto(text)), normal(100_000)
    first = model(x=x)
    model(x=x + 1)
    assert_close(first["y"], -x)
    for number, output in enumerate(first.values()):
        output[...] = number
    assert [output[0] for output in first.values()] == [0, 1, 2, 3]
    assert_close(x, normal(100_000))
    assert model(x=x)["fixed"].tolist() == [1, 2]


def test_an_output_outlives_its_model(load):
    x = normal(5000, 24)
    y = load(dense())(x=x)["y"]
    load(dense())(x=-x)
    assert_close(y, dense_answer(x))


def test_inputs_may_have_the_names_of_our_own_arguments(load):
    text = "g (float self, float feed, float timeout) => (float y) { y = Sum(self, feed, timeout) }"
    assert load(proto(text))(self=1, feed=2, timeout=4)["y"] == 7


def test_an_optional_input_may_be_left_out(load):
    model = load(proto("g (optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }"))
    assert [bool(model(feed)["y"]) for feed in ({}, {"x": None}, {"x": [1, 2]})] == [0, 0, 1]


def test_ports_say_what_the_model_declares(load):
    model = load(transformer())
    assert [f"{port.name}: {port}" for port in (*model.inputs, *model.outputs)] == [
        "ids: int64[batch, length]",
        "mask: int64[batch, length]",
        "y: float32[batch, length, 32]",
    ]
