"""Implementations of Qiskit's Sampler and Estimator primitives that run on a fleet of devices."""

import math
import threading
import uuid
from collections.abc import Iterable
from typing import Any, override

import numpy as np
from qiskit.primitives import (
    BaseEstimatorV2,
    BasePrimitiveJob,
    BaseSamplerV2,
    BitArray,
    DataBin,
    PrimitiveResult,
    PubResult,
    SamplerPubResult,
)
from qiskit.primitives.containers.estimator_pub import EstimatorPub
from qiskit.primitives.containers.sampler_pub import SamplerPub
from qiskit.providers import JobStatus

from hwctl.core.config.rig import RigOverrides
from hwctl.core.errors import BackendError, InputError
from hwctl.core.factory import AgentLike
from hwctl.core.results.output_directory import OutputDirectory
from hwctl.domains.quantum.workloads import TaskOutcome
from hwctl.execution.batch.batch_runner import BatchRunner
from hwctl.execution.batch.session import FleetSession
from hwctl.execution.batch.store import CircuitResult
from hwctl.qpu.jobs.samples import build_register_layout
from hwctl.qpu.transpile.observables import MeasurementPlan
from hwctl.qpu.workload import DEFAULT_SHOTS, MAX_SHOTS, Submission

_MIN_PRECISION = MAX_SHOTS**-0.5


class FinishedJob(BasePrimitiveJob):  # type: ignore[misc]
    """A Qiskit primitive job that has already finished.

    `Sampler.run` and `Estimator.run` block until their results are ready, so that Ctrl-C can interrupt them.
    """

    def __init__(self, pub_results: list[Any]) -> None:
        super().__init__(str(uuid.uuid4()))
        self._result = PrimitiveResult(pub_results, metadata={"version": 2})

    @override
    def result(self) -> PrimitiveResult:
        return self._result

    @override
    def status(self) -> JobStatus:
        return JobStatus.DONE

    @override
    def done(self) -> bool:
        return True

    @override
    def in_final_state(self) -> bool:
        return True

    @override
    def running(self) -> bool:
        return False

    @override
    def cancelled(self) -> bool:
        return False

    @override
    def cancel(self) -> None:
        """Do nothing, because the job has already finished."""


class _FleetPrimitive:
    """The base class of `Sampler` and `Estimator`. All calls on an instance share its devices and QPU time budget."""

    def __init__(
        self,
        fleet: Any,
        *,
        agent: AgentLike | None = None,
        seed: int | None = None,
        max_qpu_s: float | None = None,
        set: RigOverrides | None = None,
    ) -> None:
        self._session = FleetSession(fleet, agent, max_qpu_s, set)
        self._seed_rng = np.random.default_rng(seed)
        self._lock = threading.Lock()

    @property
    def qpu_s(self) -> float:
        """The estimated time spent on real devices over all calls, in seconds. It is limited by `max_qpu_s`."""
        return self._session.qpu_s

    def _run_submissions(self, submissions: list[Submission]) -> list[TaskOutcome]:
        """Run the submissions as one batch, and return their outcomes. Raise `BackendError` if a circuit failed."""
        pending_results = [
            CircuitResult(circuit_index, None, submission.circuit.name)
            for circuit_index, submission in enumerate(submissions)
        ]
        runner = BatchRunner(self._session, pending_results, on_event=None)
        outcomes: dict[int, TaskOutcome] = {}
        runner.raw_outcomes = outcomes
        with self._lock:
            seed = int(self._seed_rng.integers(2**63))
            batch_result = runner.start(dict(enumerate(submissions)), seed, OutputDirectory(None), on_progress=None)
        for circuit_index in range(len(submissions)):
            outcome = outcomes.get(circuit_index, TaskOutcome(error="detached"))
            if outcome.samples is None:
                results_hint = f"; the other results are in {batch_result.run_dir}" if batch_result.run_dir else ""
                raise BackendError(f"pub {circuit_index}: {outcome.error}{results_hint}")
        return [outcomes[circuit_index] for circuit_index in range(len(submissions))]


class Sampler(_FleetPrimitive, BaseSamplerV2):  # type: ignore[misc]
    """A Qiskit `BaseSamplerV2` that transpiles each circuit for the best qubits of a fleet and runs it there.

    A parameterized circuit is transpiled once, and stays on the same device and qubits in later calls.

    Args:
        fleet: The devices, as for `hwctl.run_circuits`. The default is five calibration snapshots.
        default_shots: The number of shots per circuit for inputs of `run` that specify none. The default is 1,024.
        **options: `agent` (by default `best-fidelity`), `seed` (by default random), `max_qpu_s` (the budget on real
            devices over all calls, by default 60 seconds) and `set` (rig overrides, as for `hwctl.run_circuits`).

    Raises:
        InputError: If `fleet` or one of `options` is invalid.
        BackendError: If a real device cannot be reached.
    """

    def __init__(self, fleet: Any = None, *, default_shots: int = DEFAULT_SHOTS, **options: Any) -> None:
        super().__init__(fleet, **options)
        self.default_shots = default_shots
        """The number of shots if neither the pub nor `run` specifies one."""

    @override
    def run(self, pubs: Iterable[Any], *, shots: int | None = None) -> FinishedJob:
        """Run the circuits in `pubs`, and block until all samples are available.

        A pub (primitive unified bloc) is Qiskit's term for a circuit together with its inputs.

        Args:
            pubs: Circuits, or `(circuit, parameter_values, shots)` tuples whose later elements are optional.
            shots: The number of shots for pubs that specify none. The default is `default_shots`.

        Returns:
            A finished job with one `SamplerPubResult` per pub. Its metadata includes `node`, `qubits` and
            `predicted_fidelity`.

        Raises:
            InputError: If a pub has more than 10,000,000 shots, or the jobs would exceed `max_qpu_s`.
            BackendError: If a pub fails, or a real device cannot be used.
        """
        if shots is None:
            shots = self.default_shots
        sampler_pubs = [SamplerPub.coerce(pub, shots) for pub in pubs]
        submissions = [Submission(pub.circuit, pub.shots, _flatten_parameter_values(pub)) for pub in sampler_pubs]
        outcomes = self._run_submissions(submissions)
        pub_results = []
        for pub, outcome in zip(sampler_pubs, outcomes, strict=True):
            assert outcome.samples is not None
            samples = outcome.samples.reshape(*pub.shape, pub.shots, -1)
            bit_arrays = {
                register_name: BitArray.from_bool_array(samples[..., column_indices], "little")
                for register_name, column_indices in build_register_layout(pub.circuit).columns.items()
                if register_name
            }
            metadata = _build_metadata(pub, pub.shots, outcome)
            pub_results.append(SamplerPubResult(DataBin(**bit_arrays, shape=pub.shape), metadata))
        return FinishedJob(pub_results)


class Estimator(_FleetPrimitive, BaseEstimatorV2):  # type: ignore[misc]
    """A Qiskit `BaseEstimatorV2` that runs untranspiled circuits on the best qubits of a fleet.

    Expectation values come from shots, without error mitigation. A circuit is transpiled once for all measurement
    bases, and stays on the same device and qubits in later calls.

    Args:
        fleet: The devices, as for `hwctl.run_circuits`. The default is five calibration snapshots.
        default_precision: The target precision (standard error) for inputs of `run` that specify none. A precision p
            costs 1 / p² shots per measurement basis. The default is 1/64.
        **options: `agent` (by default `best-fidelity`), `seed` (by default random), `max_qpu_s` (the budget on real
            devices over all calls, by default 60 seconds) and `set` (rig overrides, as for `hwctl.run_circuits`).

    Raises:
        InputError: If `fleet` or one of `options` is invalid.
        BackendError: If a real device cannot be reached.
    """

    def __init__(self, fleet: Any = None, *, default_precision: float = 1 / 64, **options: Any) -> None:
        super().__init__(fleet, **options)
        self.default_precision = default_precision
        """The target precision if neither the pub nor `run` specifies one."""

    @override
    def run(self, pubs: Iterable[Any], *, precision: float | None = None) -> FinishedJob:
        """Estimate the expectation values of the observables in `pubs`, and block until the results are available.

        A pub (primitive unified bloc) is Qiskit's term for a circuit together with its inputs.

        Args:
            pubs: `(circuit, observables, parameter_values, precision)` tuples, whose last two elements are optional.
            precision: The target precision for pubs that specify none. Each group of qubit-wise commuting terms gets
                1 / precision² shots. The default is `default_precision`.

        Returns:
            A finished job with one `PubResult` per pub. Its data has the expectation values `evs` and their standard
            errors `stds`, and its metadata includes `shots`, `node`, `qubits` and `predicted_fidelity`.

        Raises:
            InputError: If a precision needs more than 10,000,000 shots, or the jobs would exceed `max_qpu_s`.
            BackendError: If a pub fails, or a real device cannot be used.
        """
        if precision is None:
            precision = self.default_precision
        estimator_pubs = [EstimatorPub.coerce(pub, precision) for pub in pubs]
        if not all(pub.precision >= _MIN_PRECISION for pub in estimator_pubs):
            raise InputError(f"precision must be at least {_MIN_PRECISION:.5f}, since the values come from shots")
        measurement_plans = [MeasurementPlan(pub, _flatten_parameter_values(pub)) for pub in estimator_pubs]
        # The small offset prevents a rounding error from adding a shot.
        shot_counts = [math.ceil(pub.precision**-2 - 1e-9) for pub in estimator_pubs]
        submissions = [
            Submission(measurement_plan.circuit, shots, measurement_plan.parameter_values)
            for measurement_plan, shots in zip(measurement_plans, shot_counts, strict=True)
        ]
        outcomes = self._run_submissions(submissions)
        pub_results = []
        for pub, measurement_plan, shots, outcome in zip(
            estimator_pubs, measurement_plans, shot_counts, outcomes, strict=True
        ):
            assert outcome.samples is not None
            expectation_values, standard_errors = measurement_plan.estimate_observables(outcome.samples)
            metadata = _build_metadata(pub, shots, outcome) | {"target_precision": pub.precision}
            pub_results.append(
                PubResult(DataBin(evs=expectation_values, stds=standard_errors, shape=pub.shape), metadata)
            )
        return FinishedJob(pub_results)


def _flatten_parameter_values(pub: Any) -> Any:
    parameter_values = pub.parameter_values.as_array(pub.circuit.parameters)
    return parameter_values.reshape(pub.parameter_values.size, pub.circuit.num_parameters)


def _build_metadata(pub: Any, shot_count: int, outcome: TaskOutcome) -> dict[str, Any]:
    return {
        "shots": shot_count,
        "circuit_metadata": pub.circuit.metadata,
        "node": outcome.node,
        "qubits": outcome.qubits,
        "predicted_fidelity": outcome.predicted_fidelity,
    }
