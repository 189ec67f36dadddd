"""Models that differ from their files: with other weights, or with open sizes fixed."""

from collections.abc import Iterable, Mapping
from tempfile import TemporaryFile

import onnx
from onnx import helper, numpy_helper

from devices.kernel.dtypes import STRING, Array
from engine.errors import ModelError
from engine.files.arrays import ALIGNMENT, bytes_of
from engine.files.folder import Folder
from engine.files.mapped import MappedFile
from engine.frontends.onnx.protos import dtype_of
from engine.graph.inputs import unknown_name
from engine.graph.ports import Port

#: Where a model finds the weights that it was given. Only its Folder knows the file.
_GIVEN = "given weights"


def fix_sizes(model: onnx.ModelProto, names: Mapping[str, int], roles: Mapping[str, int]) -> None:
    """Fixes the open sizes that have these names, or these denotations in any case of letters."""
    graph, roles = model.graph, {role.lower(): size for role, size in roles.items()}
    for info in (*graph.input, *graph.output):
        for dim in info.type.tensor_type.shape.dim:
            size = roles.get(dim.denotation.lower(), names.get(dim.dim_param))
            if size is not None and dim.HasField("dim_value") and 0 <= dim.dim_value != size:
                raise ModelError(f"{info.name!r} has {dim.dim_value} where {size} was asked for")
            if size is not None:
                dim.dim_value = size


def replace_weights(model: onnx.ModelProto, arrays: Mapping[str, Array], folder: Folder) -> None:
    """Gives initialisers new values, of the same types."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, array in arrays.items():
        if name not in stored:
            raise ModelError(unknown_name("initialiser", name, [Port(n, "") for n in stored]))
        dtype, shape = dtype_of(stored[name].data_type), list(stored[name].dims)
        if (dtype, shape) != (array.dtype, list(array.shape)):
            given = f"{array.dtype}{list(array.shape)}"
            raise ModelError(f"the initialiser {name!r} is {dtype}{shape}, and was given {given}")
    for tensor in set_aside(arrays.items(), folder):
        stored[tensor.name].CopyFrom(tensor)


def set_aside(arrays: Iterable[tuple[str, Array]], folder: Folder) -> list[onnx.TensorProto]:
    """Initialisers for arrays, which are copied to a nameless file that `folder` then holds.

    So they take no memory, have no limit of size, and do not follow the caller's later writes.
    """
    with TemporaryFile() as file:
        tensors = []
        for name, array in arrays:
            file.write(bytes(-file.tell() % ALIGNMENT))
            tensors.append(external_tensor(name, array, _GIVEN, file.tell()))
            if tensors[-1].external_data:
                file.write(bytes_of(array).data)
        file.flush()
        folder.files[_GIVEN] = MappedFile(file, "the model's weights")
    return tensors


def external_tensor(name: str, array: Array, location: str, offset: int) -> onnx.TensorProto:
    """One whose bytes lie in a file; or within it, if ONNX does not lay them out as NumPy does."""
    is_packed = array.dtype.kind == "V" and array.dtype.itemsize == 1
    if array.dtype == STRING or is_packed or array.nbytes <= ALIGNMENT:
        return numpy_helper.from_array(array, name)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=code)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor
