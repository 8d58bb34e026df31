"""Tests that every built-in learner rejects a checkpoint in which any one array is damaged."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import hwctl

SHIPPED_PATHS = sorted((Path(hwctl.__file__).parent / "agents").rglob("*.safetensors"))
SHIPPED_PATHS_BY_AGENT = {
    (path.relative_to(Path(hwctl.__file__).parent).parts[1], path.stem): path for path in SHIPPED_PATHS
}
SARSA_RIGS = ("usb", "usb-paper")
OPTIONAL_ARRAYS = {"learning_curve", "front"}
FREE_FIRST_AXIS_ARRAYS = {*OPTIONAL_ARRAYS, "circuit.weights"}
"""The arrays whose number of rows no other array constrains."""


def iter_damaged_arrays(name, array):
    """Yield invalid variants of a checkpoint's `array`, which have a wrong shape, a wrong dtype or NaN values.

    `name` is the array's key in the checkpoint. If the array is required, also yield None, which means "delete it".
    """
    if name not in OPTIONAL_ARRAYS:
        yield None
    yield array[None]
    if array.ndim:
        yield np.zeros(array.shape[1:], array.dtype)
    for axis, axis_length in enumerate(array.shape):
        if axis == 0 and name in FREE_FIRST_AXIS_ARRAYS:
            continue
        for other_length in {0, 1, axis_length + 1} - {axis_length}:
            yield np.zeros((*array.shape[:axis], other_length, *array.shape[axis + 1 :]), array.dtype)
    if array.size:
        yield np.zeros(array.shape, np.int32)
        yield np.zeros(array.shape, np.float32 if array.dtype == np.float64 else np.float64)
        if array.dtype.kind == "f":
            yield np.full_like(array, np.nan)


def check_every_array_is_validated(rig, agent_name, path):
    agent = hwctl.build_agent(rig, f"{agent_name}@{path}")
    arrays = load_file(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    for array_name, array in arrays.items():
        for damaged_array in iter_damaged_arrays(array_name, array):
            damaged_arrays = arrays | {array_name: damaged_array}
            if damaged_array is None:
                del damaged_arrays[array_name]
            Path("invalid.safetensors").unlink(missing_ok=True)
            save_file(damaged_arrays, "invalid.safetensors", metadata)
            with pytest.raises(hwctl.InputError, match=f'^invalid.safetensors .*array "{array_name}"'):
                agent.load(Path("invalid.safetensors"))


def test_every_default_checkpoint_is_listed():
    assert len(SHIPPED_PATHS_BY_AGENT) == 16


@pytest.mark.parametrize(("domain", "agent_name"), SHIPPED_PATHS_BY_AGENT)
def test_damaged_array_of_shipped_checkpoint_is_named(domain, agent_name):
    check_every_array_is_validated(domain, agent_name, SHIPPED_PATHS_BY_AGENT[domain, agent_name])


@pytest.mark.parametrize("rig", SARSA_RIGS)
def test_damaged_array_of_sarsa_checkpoint_is_named(rig):
    check_every_array_is_validated(rig, "sarsa", hwctl.train(rig, out="table", steps=50).checkpoint.absolute())


def test_sarsa_checkpoint_with_negative_update_count_is_rejected():
    agent = hwctl.build_agent("usb", f"sarsa@{hwctl.train('usb', out='table', steps=5).checkpoint}")
    next(iter(agent.q_table.values())).update_counts[0] = -1
    agent.save(Path("table"))
    with pytest.raises(hwctl.InputError, match='table is damaged: array "tries" has negative'):
        agent.load(Path("table"))


@pytest.mark.full
def test_validation_does_not_import_torch():
    python_source = (
        f"import sys, hwctl; [hwctl.build_agent(*agent) for agent in {list(SHIPPED_PATHS_BY_AGENT)}];"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", python_source], text=True) == "False\n"


@pytest.mark.full
@pytest.mark.parametrize(("domain", "agent_name"), [agent for agent in SHIPPED_PATHS_BY_AGENT if "a3c" not in agent[1]])
def test_new_checkpoint_with_other_sizes_is_accepted(domain, agent_name):
    overrides = {"agent.episodes": 4}
    if agent_name not in ("rf-clb", "q-learning"):
        overrides["agent.width"] = 5
    if agent_name.startswith("vqc-"):
        overrides |= {"agent.qubits": 3, "agent.layers": 2}
    hwctl.train(domain, agent=agent_name, steps=1, out="checkpoint", set=overrides)
    assert hwctl.build_agent(domain, f"{agent_name}@checkpoint").learning_curve[-1].steps > 0
