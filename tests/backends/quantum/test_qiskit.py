"""Tests of the Qiskit backend on calibration snapshots, simulators and a third-party backend."""

from pathlib import Path

import pytest
from qiskit.providers import BackendV2, Options
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit_aer import AerSimulator

import hwctl
from tests.support.circuits import get_most_frequent_outcome, make_bitstring_circuit, make_ghz_circuit
from tests.support.processes import run_hwctl


class ThirdPartyBackend(BackendV2):
    """A Qiskit backend that imitates another vendor's device by using Aer. hwctl must treat it as a real device."""

    max_circuits = 2
    target = GenericBackendV2(4, seed=0).target

    def __init__(self):
        super().__init__(name="other")
        self.jobs = {}

    @classmethod
    def _default_options(cls):
        return Options()

    def run(self, circuits, shots):
        assert len(circuits) <= self.max_circuits
        job = AerSimulator().run(circuits, shots=shots)
        return self.jobs.setdefault(job.job_id(), job)

    def retrieve_job(self, job_id):
        return self.jobs[job_id]


def test_sim_metrics_match_generated_circuits_on_snapshots():
    sim_metrics = hwctl.run("quantum", backend="sim", set={"workload.tasks": 60}).metrics
    aer_metrics = hwctl.run("quantum", backend="qiskit", set={"workload.tasks": 60}).metrics
    assert aer_metrics["weighted_success_rate"] == pytest.approx(sim_metrics["weighted_success_rate"], abs=0.05)
    assert aer_metrics["mean_fidelity"] == aer_metrics["measured_fidelity"]
    assert aer_metrics["measured_fidelity"] == pytest.approx(sim_metrics["mean_fidelity"], abs=0.05)
    assert sim_metrics["measured_fidelity"] is None


def test_rig_generated_from_devices_predicts_their_fidelity():
    rig_path = hwctl.init("quantum", device="fake_manila, Fake-Guadalupe")
    sim_metrics = hwctl.run(rig_path, backend="sim", agent="edf", set={"workload.tasks": 30}).metrics
    aer_metrics = hwctl.run(rig_path, backend="qiskit", agent="edf", set={"workload.tasks": 30}).metrics
    assert aer_metrics["on_time"] == sim_metrics["on_time"]
    assert aer_metrics["measured_fidelity"] == pytest.approx(sim_metrics["predicted_fidelity"], abs=0.03)


@pytest.mark.full
def test_init_with_device_suggests_device_backend():
    stdout_text = run_hwctl("init", "quantum", "--device", "fake_manila").stdout
    assert "hwctl run quantum.toml --backend qiskit" in stdout_text


def test_devices_option_accepts_file_reference_and_backend_object():
    Path("custom.py").write_text("from qiskit_aer import AerSimulator\nnoiseless = AerSimulator()")
    devices_by_node = {"n1": "custom.py:noiseless", "n2": AerSimulator()}
    overrides = {"system.nodes": 2, "backend.qiskit.devices": devices_by_node, "workload.tasks": 6}
    assert hwctl.run("quantum-paper", backend="qiskit", agent="least-busy", set=overrides).metrics["mean_fidelity"] == 1


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ({"fast": "fake_manilla"}, 'did you mean "fake_manila"'),
        ({"fats": "fake_manila"}, 'did you mean "fast"'),
        ({"medium": "fake_manila"}, "has 7 qubits, but fake_manila has only 5"),
        ({"fast": 3}, "a name or a Qiskit BackendV2"),
    ],
)
def test_invalid_device_raises_input_error(devices, message):
    with pytest.raises(hwctl.InputError, match=message):
        hwctl.open_backend("quantum", "qiskit", set={"backend.qiskit.devices": devices})


def test_third_party_backend_gets_grouped_resumable_jobs():
    backend = ThirdPartyBackend()
    bitstrings = ["01", "10", "110", "0111", "1"]
    batch = hwctl.run_circuits(map(make_bitstring_circuit, bitstrings), fleet=[backend], detach=True)
    with pytest.raises(hwctl.InputError, match="specify these devices again"):
        hwctl.resume_circuits(batch.run_dir)
    results = hwctl.resume_circuits(batch.run_dir, fleet=backend).results
    assert [get_most_frequent_outcome(result.counts) for result in results] == bitstrings
    assert len(backend.jobs) == 3


def test_circuits_with_tight_deadlines_run_on_disjoint_qubits():
    def count_used_qubits(deadline_s):
        workload = hwctl.Circuits([hwctl.Submission(make_ghz_circuit(3), deadline_s=deadline_s) for _ in range(4)])
        overrides = {"system.nodes": 1, "system.every_node.qubits": 27, "backend.qiskit.devices.n1": "fake_algiers"}
        run = hwctl.run("quantum-paper", backend="qiskit", agent="best-fidelity", set=overrides, workload=workload)
        assert run.metrics["success_rate"] == 1
        return len({qubit for outcome in workload.outcomes.values() for qubit in outcome.qubits})

    assert count_used_qubits(deadline_s=None) == 3
    assert count_used_qubits(deadline_s=0.3) == 12


def test_sim_backend_predicts_fidelity_without_sampling():
    workload = hwctl.Circuits([make_ghz_circuit(3), make_ghz_circuit(9)])
    hwctl.run("quantum-paper", workload=workload)
    narrow_outcome, wide_outcome = workload.outcomes.values()
    assert narrow_outcome.status == "completed"
    assert narrow_outcome.samples is None
    assert narrow_outcome.predicted_fidelity == pytest.approx(0.98**3 * 0.99**2, abs=0.03)
    assert wide_outcome.status == "failed"
