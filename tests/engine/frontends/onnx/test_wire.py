"""Weights that are found in a model's bytes, without protobuf."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from devices.system.mappings import file_under
from engine.errors import ModelError
from engine.files.folder import Folder
from engine.files.mapped import MappedFile
from engine.frontends.onnx.protos import read_model
from engine.frontends.onnx.wire import data_locations

NUMBERS = np.arange(1 << 19, dtype=np.float32).reshape(512, -1)


def model_with(*tensors):
    return helper.make_model(helper.make_graph([], "g", [], [], tensors), doc_string="kept")


def read(data):
    return read_model(MappedFile(data), Folder(None))


def test_large_weights_stay_in_the_file_and_all_are_as_onnx_reads_them(tmp_path):
    nibbles = TensorProto(name="nibbles", data_type=TensorProto.INT4, dims=[1 << 18])
    nibbles.raw_data = bytes(range(256)) * 512
    tensors = [
        numpy_helper.from_array(NUMBERS[0], "small"),
        numpy_helper.from_array(NUMBERS, "large"),
        helper.make_tensor("listed", TensorProto.FLOAT, [1 << 15], NUMBERS.ravel()[: 1 << 15]),
        nibbles,
        numpy_helper.from_array(NUMBERS[::2].astype(np.int64), "last"),
    ]
    onnx.save(model_with(*tensors), tmp_path / "model.onnx")
    model, weights = read_model(MappedFile(tmp_path / "model.onnx"), Folder(tmp_path))
    assert model == model_with()
    assert list(weights) == [tensor.name for tensor in tensors]
    assert [name for name, array in weights.items() if file_under(array)] == ["large", "last"]
    for tensor in tensors:
        np.testing.assert_array_equal(weights[tensor.name], numpy_helper.to_array(tensor))


def test_a_graph_that_is_written_in_two_parts_is_joined():
    parts = (model_with(numpy_helper.from_array(NUMBERS + n, name)) for n, name in enumerate("ab"))
    _, weights = read(b"".join(part.SerializeToString() for part in parts))
    assert {name: array[0, 0] for name, array in weights.items()} == {"a": 0, "b": 1}


def test_data_of_the_wrong_size_is_refused():
    tensor = numpy_helper.from_array(NUMBERS, "w")
    tensor.dims[0] += 1
    with pytest.raises(ModelError, match="'w' cannot be read"):
        read(model_with(tensor).SerializeToString())


@pytest.mark.parametrize("ending", [b"", b"\x3a", b"\x3a\x80", b"\x3a\x05\x2a"])
def test_a_truncated_model_is_refused(ending):
    whole = model_with(numpy_helper.from_array(NUMBERS, "w")).SerializeToString()
    with pytest.raises(ModelError, match="truncated"):
        read(whole + ending if ending else whole[: len(whole) // 2])


def test_each_data_file_is_named_once():
    tensors = [TensorProto(name=name) for name in "abc"]
    for tensor, location in zip(tensors, ["one.bin", "two.bin", "one.bin"]):
        tensor.external_data.add(key="offset", value="0")
        tensor.external_data.add(key="location", value=location)
    data = model_with(*tensors).SerializeToString()
    assert data_locations(memoryview(data)) == ["one.bin", "two.bin"]
