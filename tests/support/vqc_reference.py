"""Test cases for the VQC layer, and reference results computed by PennyLane."""

import pennylane as qml
import torch

from hwctl.agents.vqc import VQC


def make_test_case(qubit_count, layer_count, batch_size, encoding="y", *, std=0.4, dtype=torch.float32, **options):
    """Return a `VQC` layer, random inputs, and a random output gradient. `options` are passed to `VQC`.

    `std` is the standard deviation of the inputs and weights, which are rotation angles. Its default is small, because
    large angles give outputs near zero, at which an incorrect circuit would also match the reference.
    """
    torch.manual_seed(qubit_count + 100 * layer_count)
    layer = VQC(qubit_count, layer_count, encoding, **options).to(dtype)
    torch.nn.init.normal_(layer.weights, std=std)
    inputs = std * torch.randn(batch_size, qubit_count, dtype=dtype)
    output_gradient = torch.randn(batch_size, qubit_count, dtype=dtype) / batch_size**0.5
    return layer, inputs, output_gradient


def differentiate_layer(layer, inputs, output_gradient):
    """Run a forward and a backward pass. Return the outputs, the input gradient and the weight gradient."""
    inputs = inputs.clone().requires_grad_()
    outputs = layer(inputs)
    return outputs.detach(), *torch.autograd.grad(outputs, (inputs, layer.weights), output_gradient)


def differentiate_with_pennylane(layer, inputs, output_gradient):
    """Return the outputs, input gradient and weight gradient of `layer`, as PennyLane computes them in float64."""
    wires = range(inputs.shape[1])

    @qml.qnode(qml.device("default.qubit", wires=wires), interface="torch", diff_method="backprop")
    def run_circuit(inputs, weights):
        for axis in layer.executor.config.encoding.upper():
            qml.AngleEmbedding(inputs, wires, rotation=axis)
        qml.StronglyEntanglingLayers(weights, wires)
        return [qml.expval(qml.Z(wire)) for wire in wires]

    differentiable_inputs = [tensor.detach().double().requires_grad_() for tensor in (inputs, layer.weights)]
    outputs = torch.stack(run_circuit(*differentiable_inputs), -1).view(inputs.shape)
    return outputs.detach(), *torch.autograd.grad(outputs, differentiable_inputs, output_gradient.double())


def assert_tensors_close(actual_tensors, expected_tensors, tolerance):
    for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True):
        torch.testing.assert_close(actual_tensor.double(), expected_tensor.double(), rtol=0, atol=tolerance)
