"""torch's Adam on one flat vector of all parameters, which is fast and can be shared among processes."""

import math

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

SHARED_WEIGHTS_ROW = 0
"""The row of a shared optimiser state that holds the weights. Adam's first and second moments follow it."""
SHARED_ROW_COUNT = 3

_MAX_GRADIENT_NORM = 1.0
_BETA_1 = 0.9
_BETA_2 = 0.999
_EPSILON = 1e-8


def flatten_parameters(network: nn.Module) -> tuple[list[nn.Parameter], Tensor]:
    """Replace the trainable parameters of `network` with views of one flat vector.

    Writing to the vector then updates the network's parameters.

    Returns:
        The trainable parameters, and the vector.
    """
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    flat_weights = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(flat_weights, parameters)
    return parameters, flat_weights


class FlatAdam:
    """Adam with gradient clipping and linear decay of the learning rate.

    It calls torch's functional API, which takes the moments as arguments, so they can be in shared memory. The class
    `torch.optim.Adam` would also import `torch._dynamo`, which delays the start of every training process.

    Args:
        network: The module to optimise. Its trainable parameters become views of `weights`.
        learning_rate: The initial learning rate.
        shared_state: A tensor whose three rows are the weights and Adam's two moments, which other processes also
            update, without a lock. With the default, None, the state is private.
    """

    def __init__(self, network: nn.Module, learning_rate: float, shared_state: Tensor | None = None) -> None:
        self._parameters, self.weights = flatten_parameters(network)
        if shared_state is None:
            self._master_weights = self.weights
            self._moments = torch.zeros(2, len(self.weights))
        else:
            self._master_weights = shared_state[SHARED_WEIGHTS_ROW]
            self._moments = shared_state[SHARED_WEIGHTS_ROW + 1 :]
        self._learning_rate = learning_rate
        self._step_count = torch.zeros(())

    def step(self, loss: Tensor, budget_fraction: float) -> None:
        """Update the weights by one gradient step.

        Args:
            loss: The scalar to minimise. Its gradient is clipped to a norm of 1.
            budget_fraction: The fraction of the training budget that is spent. The learning rate is multiplied by
                `1 - budget_fraction`.

        Raises:
            FloatingPointError: The gradient is not finite.
        """
        parameter_gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradient = torch.cat([parameter_gradient.reshape(-1) for parameter_gradient in parameter_gradients])
        gradient_norm = float(gradient.norm())
        if not math.isfinite(gradient_norm):
            raise FloatingPointError("the gradient is not finite; lower the learning rate")
        gradient *= min(_MAX_GRADIENT_NORM / (gradient_norm + 1e-12), 1)
        first_moment, second_moment = self._moments
        adam(
            params=[self._master_weights],
            grads=[gradient],
            exp_avgs=[first_moment],
            exp_avg_sqs=[second_moment],
            max_exp_avg_sqs=[],
            state_steps=[self._step_count],
            fused=True,
            amsgrad=False,
            beta1=_BETA_1,
            beta2=_BETA_2,
            lr=self._learning_rate * (1 - budget_fraction),
            weight_decay=0,
            eps=_EPSILON,
            maximize=False,
        )
        if self._master_weights is not self.weights:
            self.weights.copy_(self._master_weights)
