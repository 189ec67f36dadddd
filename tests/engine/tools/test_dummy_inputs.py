"""Made-up inputs for the signatures that exporters write."""

import numpy as np
import pytest

from engine.errors import InputError
from engine.graph.ports import Port
from engine.tools.dummy_inputs import dummy_inputs


def port(name, dtype, *shape):
    return Port(name, "tensor(any)", np.dtype(dtype), shape)


def shapes(ports, *rules, **given):
    return [value.shape for value in dummy_inputs(ports, rules, given).values()]


def test_a_shape_carries_over_to_the_other_inputs():
    named = [port("ids", "int64", "batch", "length"), port("mask", "int64", "batch", "length")]
    unnamed = [port("ids", "int64", "s0", "s1"), port("mask", "int64", None, "s3")]
    for ports in (named, unnamed):
        assert shapes(ports) == [(1, 16), (1, 16)]
        assert shapes(ports, "mask=2x7") == [(2, 7), (2, 7)]
        assert shapes(ports, ids=np.ones((3, 4))) == [(3, 4)]
    assert shapes(named, "length=128") == [(1, 128), (1, 128)]


@pytest.mark.parametrize("text", ["2x7", "2X7", "2,7", "[2, 7]", "(2, 7)", "2×7", " 2 x 7 "])
def test_shapes_as_people_type_them(text):
    assert shapes([port("x", "float32", None, None)], f"x={text}") == [(2, 7)]


def test_a_decoder_starts_with_an_empty_cache():
    ports = [
        port("input_ids", "int64", "batch_size", "sequence_length"),
        port("attention_mask", "int64", "batch_size", "past_sequence_length + sequence_length"),
        port("past_key_values.0.key", "float32", "batch_size", 12, "past_sequence_length", 64),
    ]
    assert shapes(ports) == [(1, 16), (1, 16), (1, 12, 0, 64)]
    rules = ("input_ids=2x1", "past_sequence_length=9")
    assert shapes(ports, *rules) == [(2, 1), (2, 10), (2, 12, 9, 64)]


def test_sound_images_and_scalars():
    assert shapes([port("input_values", "float32", "batch", "length")]) == [(1, 16000)]
    image = port("pixel_values", "float32", "batch_size", "num_channels", "height", "width")
    assert shapes([image, port("k", "int64")]) == [(1, 3, 224, 224), ()]


def test_values_suit_their_names():
    names = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "divisor")
    ports = [*(port(name, "int32", 1, 40) for name in names), port("x", "float16", 1000)]
    ids, mask, types, positions, divisor, x = dummy_inputs(ports, (), {}).values()
    assert (ids.dtype, x.dtype) == (np.int32, np.float16)
    assert set(ids.flat) == {0, 1}
    assert mask.all() and divisor.all() and not types.any()
    assert positions.tolist() == [list(range(40))]
    assert 0 < x.min() < 0.1 < 0.9 < x.max() <= 1


def test_what_cannot_be_made_up():
    assert dummy_inputs([Port("x", "optional(tensor(float))", np.dtype("f4"), (1,))], (), {}) == {}
    with pytest.raises(InputError, match="cannot make up the input 'x'"):
        dummy_inputs([Port("x", "map(string,tensor(float))")], (), {})
    with pytest.raises(InputError, match="'n' is one size"):
        shapes([port("x", "float32", "n")], "n=1x2")
