"""The base class of the agents whose scoring network contains a variational circuit. Only training needs torch."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

import numpy as np

from hwctl.agents.learn.scorer_specs import build_scorer_specs
from hwctl.agents.learn.scoring_agent import ScoringAgent
from hwctl.agents.vqc.circuit import CircuitConfig, Encoding, Executor, RealArray
from hwctl.agents.vqc.executors.registry import create_executor
from hwctl.core.budget import Budget
from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import FeatureArray, IntArray
from hwctl.core.support.imports import ImportReference
from hwctl.core.training.array_specs import ArraySpec, Dimension
from hwctl.core.training.checkpoints import Checkpoint
from hwctl.core.training.problem import Choices, ProblemFactory

if TYPE_CHECKING:
    from torch import nn

_CIRCUIT_WEIGHTS_KEY = "circuit.weights"
_YZ_ENCODING_KEY = "twisted"
"""The name of the checkpoint array that records whether the encoding is "yz"."""
_ANGLES_PER_ROTATION = 3
# The circuit of the thesis that the quantum domain implements.
_DEFAULT_QUBITS = 10
_DEFAULT_LAYERS = 3
_DEFAULT_ENCODING: Encoding = "y"


class HybridAgent[System, Observation, Action](ScoringAgent[System, Observation, Action]):
    """A `ScoringAgent` whose network encodes the state features with a variational quantum circuit.

    The circuit runs at most once per decision, and its outputs are used to score all the candidate actions.
    """

    options: Any
    """An instance of one of the options classes in `hwctl.agents.vqc.settings`."""
    executor: Executor
    """The executor that evaluates the circuit for decisions."""

    @property
    @override
    def checkpoint_agent_name(self) -> str:
        return f"Vqc{super().checkpoint_agent_name}"

    @override
    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self.feature_counts:
            return
        qubit_count = Dimension("qubit count")
        circuit_specs = {
            _CIRCUIT_WEIGHTS_KEY: ArraySpec((Dimension("layer count"), qubit_count, _ANGLES_PER_ROTATION)),
            _YZ_ENCODING_KEY: ArraySpec((), np.bool_),
            "angles.weight": ArraySpec((qubit_count, self.feature_counts.state)),
            "angles.bias": ArraySpec((qubit_count,)),
        }
        checkpoint.check_arrays(circuit_specs | build_scorer_specs(self.feature_counts._replace(state=qubit_count)))

    @override
    def load(self, path: Path) -> None:
        """Load the checkpoint at `path`, and create the `executor` that runs its circuit.

        Raises:
            InputError: The option `qubits`, `layers` or `encoding` is set, and differs from the checkpoint's circuit.
        """
        super().load(path)
        options = self.options
        circuit_config = self._build_circuit_config()
        if (
            options.qubits not in (None, circuit_config.n_qubits)
            or options.layers not in (None, circuit_config.n_layers)
            or options.encoding not in (None, circuit_config.encoding)
        ):
            raise InputError(
                f"the circuit in {path} has {circuit_config.n_qubits} qubits, {circuit_config.n_layers} layers and "
                f"the encoding {circuit_config.encoding}; to use a different circuit, train a new checkpoint"
            )
        device_spec = options.device
        if isinstance(device_spec, str) and (import_reference := ImportReference.match(device_spec)):
            device_spec = str(import_reference.map_path(self.base_directory.joinpath))
        execution_config = CircuitConfig(
            n_qubits=circuit_config.n_qubits,
            n_layers=circuit_config.n_layers,
            encoding=circuit_config.encoding,
            executor=options.executor,
            device=device_spec,
            shots=options.shots,
            seed=self.seed,
            max_qpu_s=options.max_qpu_s * self.context.budget_fraction,
        )
        self.executor = create_executor(execution_config)

    @override
    def choose(self, choices: Choices) -> IntArray:
        if (choices.counts == 1).all():  # With a single candidate, running the circuit would waste device time.
            return choices.counts - 1
        return super().choose(replace(choices, states=self.encode_states(choices.states)))

    def encode_states(self, states: FeatureArray) -> RealArray:
        """Return the circuit's expectation value of Z on each qubit, for each row of state features in `states`.

        This computes the same as `HybridScorer.encode_states`, but without torch.
        """
        input_angles = np.pi / 2 * np.tanh(states @ self.weights["angles.weight"].T + self.weights["angles.bias"])
        return self.executor.compute_outputs(input_angles, self.weights[_CIRCUIT_WEIGHTS_KEY])

    @override
    def train(self, problems: ProblemFactory, budget: Budget, seed: int) -> Generator[int]:
        # Training always uses the exact executor, because on a device one sample's gradient takes hundreds of circuits.
        self.executor = create_executor(self._build_circuit_config())
        self.weights[_YZ_ENCODING_KEY] = np.array(self.executor.config.encoding == "yz")
        return super().train(problems, budget, seed)

    @override
    def build_network(self, example_choices: Choices) -> nn.Module:
        from hwctl.agents.vqc.layer import VQC
        from hwctl.agents.vqc.network import HybridScorer

        circuit_config = self._build_circuit_config()
        circuit = VQC(circuit_config.n_qubits, circuit_config.n_layers, circuit_config.encoding)
        return HybridScorer(example_choices, self.hidden_width, circuit)

    def _build_circuit_config(self) -> CircuitConfig:
        """Return a configuration that simulates this agent's circuit exactly, with the "native" executor.

        The qubit count, layer count and encoding come from `weights`, or from `options` if there are no weights yet.
        """
        if _CIRCUIT_WEIGHTS_KEY not in self.weights:
            return CircuitConfig(
                n_qubits=self.options.qubits or _DEFAULT_QUBITS,
                n_layers=self.options.layers or _DEFAULT_LAYERS,
                encoding=self.options.encoding or _DEFAULT_ENCODING,
            )
        layer_count, qubit_count, _ = self.weights[_CIRCUIT_WEIGHTS_KEY].shape
        return CircuitConfig(qubit_count, layer_count, "yz" if self.weights[_YZ_ENCODING_KEY] else "y")
