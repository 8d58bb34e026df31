from copy import deepcopy

import torch
from torch import nn

from hwctl.agents.learn.optimizer import SHARED_ROW_COUNT, SHARED_WEIGHTS_ROW, FlatAdam, flatten_parameters


def test_flat_adam_matches_torch_adam_with_gradient_clipping():
    network = nn.Linear(3, 2)
    reference_network = nn.Linear(3, 2)
    reference_network.load_state_dict(network.state_dict())
    optimizer = FlatAdam(network, 0.01)
    reference_optimizer = torch.optim.Adam(reference_network.parameters(), 0.01)
    for inputs in torch.randn(30, 5, 3):
        optimizer.step(network(inputs).square().sum(), budget_fraction=0)
        reference_optimizer.zero_grad()
        reference_network(inputs).square().sum().backward()
        nn.utils.clip_grad_norm_(reference_network.parameters(), 1)
        reference_optimizer.step()
    assert torch.allclose(network.weight, reference_network.weight, atol=1e-5)


def test_optimizers_with_shared_state_update_same_weights_and_moments():
    first_network = nn.Linear(3, 1, bias=False)
    second_network = deepcopy(first_network)
    shared_state = torch.zeros(SHARED_ROW_COUNT, 3)
    _, shared_state[SHARED_WEIGHTS_ROW] = flatten_parameters(first_network)
    gradient = torch.tensor([0.1, -0.2, 0.3])
    for network in (first_network, second_network):
        FlatAdam(network, 0.01, shared_state).step(network(gradient).sum(), budget_fraction=0)
    weights, first_moment, second_moment = shared_state
    assert torch.equal(second_network.weight[0], weights)
    assert ((first_network.weight[0] - weights) * gradient > 0).all()
    assert torch.allclose(first_moment, (1 - 0.9**2) * gradient)
    assert torch.allclose(second_moment, (1 - 0.999**2) * gradient**2)
