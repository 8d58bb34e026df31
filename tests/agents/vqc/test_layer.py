"""Tests of the VQC layer with the native executor, compared with PennyLane's backpropagation."""

import copy
import io
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hwctl
from hwctl.agents.vqc import VQC
from hwctl.agents.vqc.executors import memory_limits, native
from tests.support.vqc_reference import (
    assert_tensors_close,
    differentiate_layer,
    differentiate_with_pennylane,
    make_test_case,
)


@settings(max_examples=25)
@given(
    st.integers(1, 11), st.integers(1, 12), st.integers(1, 19), st.sampled_from(["y", "yz"]), st.sampled_from([0.2, 3])
)
def test_outputs_and_gradients_match_pennylane(qubit_count, layer_count, batch_size, encoding, std):
    test_case = make_test_case(qubit_count, min(layer_count, 40 // qubit_count), batch_size, encoding, std=std)
    assert_tensors_close(differentiate_layer(*test_case), differentiate_with_pennylane(*test_case), 1e-5)


@pytest.mark.full  # Each precision and lane count is compiled separately.
@pytest.mark.parametrize(
    ("qubit_count", "layer_count", "batch_size", "dtype", "tolerance"),
    [
        (5, 6, 7, torch.float64, 1e-12),
        (13, 3, 1, torch.float64, 1e-12),
        (12, 4, 2, torch.float32, 1e-5),
        (15, 2, 5, torch.float32, 1e-5),
        (3, 300, 3, torch.float32, 1e-5),
        (20, 2, 1, torch.float32, 1e-5),
    ],
)
def test_wide_deep_and_float64_circuits_match_pennylane(qubit_count, layer_count, batch_size, dtype, tolerance):
    test_case = make_test_case(qubit_count, layer_count, batch_size, "yz", dtype=dtype)
    outputs_and_gradients = differentiate_layer(*test_case)
    assert {tensor.dtype for tensor in outputs_and_gradients} == {dtype}
    assert_tensors_close(outputs_and_gradients, differentiate_with_pennylane(*test_case), tolerance)


def test_zero_weights_give_products_of_cosines():
    layer = VQC(3, 1)
    inputs = torch.tensor([0.3, 0.7, 1.1])
    torch.nn.init.zeros_(layer.weights)
    cos_0, cos_1, cos_2 = inputs.cos()
    assert torch.allclose(layer(inputs), torch.stack([cos_1 * cos_2, cos_0 * cos_1, cos_0 * cos_1 * cos_2]))


def test_results_do_not_depend_on_threads_chunks_or_phase_cache(monkeypatch):
    expected_results = differentiate_layer(*make_test_case(6, 7, 101))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    patched_limits = {"_MIN_UPDATES_PER_THREAD": 1, "_MAX_UPDATES_PER_CALL": 1, "_MAX_CACHED_PHASES": 2 * 2**6}
    for limit_name, limit_value in patched_limits.items():
        monkeypatch.setattr(native, limit_name, limit_value)
        assert_tensors_close(differentiate_layer(*make_test_case(6, 7, 101)), expected_results, 1e-6)


def test_layer_accepts_any_batch_shape_stride_and_real_dtype():
    layer = VQC(3, 2)
    inputs = torch.randint(3, (3, 5, 4)).permute(2, 1, 0)
    expected_outputs = torch.stack([layer(input_row.float()) for input_row in inputs.reshape(-1, 3)]).view(4, 5, 3)
    assert torch.allclose(layer(inputs), expected_outputs)
    assert torch.allclose(layer.half()(inputs.half()).float(), expected_outputs, atol=5e-3)
    layer(torch.empty(0, 3)).sum().backward()
    assert not layer.weights.grad.any()


def test_nan_input_affects_only_its_sample():
    layer, inputs, _ = make_test_case(4, 2, 5)
    expected_outputs = layer(inputs).detach()
    inputs[2, 1] = torch.nan
    expected_outputs[2] = torch.nan
    assert torch.allclose(layer(inputs), expected_outputs, equal_nan=True)


def test_layer_trains_and_supports_deepcopy_and_save():
    torch.manual_seed(0)
    target_layer = VQC(3, 2)
    trained_layer = VQC(3, 2)
    inputs = torch.randn(64, 3)
    target_outputs = target_layer(inputs).detach()
    optimizer = torch.optim.Adam(trained_layer.parameters(), 0.05)
    for _ in range(300):
        optimizer.zero_grad()
        (trained_layer(inputs) - target_outputs).square().mean().backward()
        optimizer.step()
    serialized_buffer = io.BytesIO()
    torch.save(copy.deepcopy(trained_layer), serialized_buffer)
    loaded_layer = torch.load(io.BytesIO(serialized_buffer.getvalue()), weights_only=False)
    assert torch.allclose(loaded_layer(inputs), target_outputs, atol=0.02)
    assert list(trained_layer.state_dict()) == ["weights"]


def test_second_derivative_raises():
    layer, inputs, _ = make_test_case(2, 1, 1)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(layer(inputs.requires_grad_()).sum(), inputs, create_graph=True)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: VQC(0, 1), "n_qubits is 0; expected an integer from 1"),
        (lambda: VQC(2, 1.5), "n_layers is 1.5; expected an integer"),
        (lambda: VQC(2, 1, "x"), 'encoding is "x"; expected "y" or "yz"'),
        (lambda: VQC(2, 1, executor="aer"), 'expected "native" or'),
        (lambda: VQC(2, 1, device="fake_manila"), 'need the executor "qiskit" or "pennylane"'),
        (lambda: VQC(2, 1)(torch.zeros(4, 3)), r"shape \(batch, 2\), not \(4, 3\)"),
        (lambda: VQC(2, 1)(np.zeros((4, 2))), "takes a real tensor"),
        (lambda: VQC(40, 3), "40 qubits would take 57,174.6 GB"),
        (lambda: VQC(1000, 3), r"1000 qubits would take over 2\^1005 bytes"),
    ],
)
def test_invalid_argument_raises_input_error(invalid_call, message):
    with pytest.raises(hwctl.InputError, match=message):
        invalid_call()


@pytest.mark.full  # The single-lane kernel is compiled separately.
def test_low_memory_falls_back_to_one_lane_and_then_raises(monkeypatch):
    layer, inputs, output_gradient = make_test_case(18, 2, 8)
    expected_results = differentiate_layer(layer, inputs, output_gradient)
    monkeypatch.setattr(memory_limits.psutil, "virtual_memory", lambda: SimpleNamespace(available=40e6))
    differentiate_layer(layer, inputs[:1], output_gradient[:1])  # Compiles the kernel before memory is traced.
    tracemalloc.start()
    low_memory_results = differentiate_layer(layer, inputs, output_gradient)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_tensors_close(low_memory_results, expected_results, 1e-5)
    assert 2**18 * 8 < peak_bytes < 40e6
    with pytest.raises(hwctl.InputError, match=r"22 qubits would take 0\.2 GB"):
        VQC(22, 2)
