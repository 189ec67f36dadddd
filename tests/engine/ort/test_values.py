"""OrtValue and IOBinding, on each device."""

import numpy as np
import pytest

import engine
import engine.ort as ort
from tests.engine.samples import assert_close, dense, dense_answer, normal

X = normal(3, 24)


@pytest.fixture
def kind(device):
    return device.partition(":")[0]


@pytest.fixture
def session(kind):
    return ort.InferenceSession(dense(), providers=[f"{kind.upper()}ExecutionProvider"])


def test_a_value_describes_itself(kind):
    value = ort.OrtValue.ortvalue_from_numpy(X.copy(), kind, 0)
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 24], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes()) == (kind, X.nbytes)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence()
    value.update_inplace(-X)
    assert_close(value.numpy(), -X)
    assert ort.OrtValue.from_dlpack(value).data_ptr() == value.data_ptr()
    with pytest.raises(engine.InputError, match="axis 0 must have size 3"):
        value.update_inplace(X[:2])


def test_a_host_value_shares_the_arrays_memory():
    assert ort.OrtValue.ortvalue_from_numpy(X).data_ptr() == X.ctypes.data


def test_running_with_values(session, kind):
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(X, kind, 0)}
    assert_close(session.run(None, feed)[0], dense_answer(X))
    (y,) = session.run_with_ort_values(["y"], feed)
    assert y.device_name() == kind
    assert_close(y.numpy(), dense_answer(X))


def test_outputs_stay_on_the_device_between_runs(session, kind):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", kind)
    session.run_with_iobinding(binding)
    (first,) = binding.get_outputs()
    assert first.device_name() == kind
    binding.bind_ortvalue_input("x", first)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cpu"
    assert_close(binding.copy_outputs_to_cpu()[0], dense_answer(dense_answer(X)))


def test_buffers_by_address(session, kind):
    x = ort.OrtValue.ortvalue_from_numpy(X.copy(), kind, 0)
    y = ort.OrtValue.ortvalue_from_shape_and_type([3, 24], np.float32, kind, 0)
    binding = session.io_binding()
    binding.bind_input("x", kind, 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("y", kind, 0, 1, y.shape(), y.data_ptr())
    for given in X, -X:
        x.update_inplace(given)
        session.run_with_iobinding(binding)
        assert_close(y.numpy(), dense_answer(given))


def test_one_buffer_may_be_both_input_and_output(session, kind):
    value, binding = ort.OrtValue.ortvalue_from_numpy(X.copy(), kind, 0), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert_close(value.numpy(), dense_answer(X))


def test_bad_bindings(session, kind):
    binding = session.io_binding()
    with pytest.raises(engine.InputError, match="unknown input 'z'"):
        binding.bind_cpu_input("z", X)
    with pytest.raises(engine.InputError, match="is not a buffer"):
        binding.bind_input("x", kind, 0, np.float32, [3, 24], 0)
    with pytest.raises(engine.InputError, match="needs element_type and shape"):
        binding.bind_output("y", kind, buffer_ptr=X.ctypes.data)
    binding.bind_cpu_input("x", X)
    with pytest.raises(engine.InputError, match="no output is bound"):
        session.run_with_iobinding(binding)
    small = ort.OrtValue.ortvalue_from_shape_and_type([2, 24], np.float32, kind, 0)
    binding.bind_ortvalue_output("y", small)
    with pytest.raises(engine.InputError, match=r"'y' is float32\[3, 24\]"):
        session.run_with_iobinding(binding)
    assert not small.numpy().any()
    binding.clear_binding_outputs()
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], dense_answer(X))
