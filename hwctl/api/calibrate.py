"""Calibration of the simulator against a recorded run."""

from pathlib import Path

from hwctl.core.factory import AgentLike
from hwctl.core.results.reader import RunLike, open_run
from hwctl.core.support.files import PathLike
from hwctl.core.support.locks import lock_output_file
from hwctl.execution.calibration import CalibrationResult, calibrate_rig


def calibrate(run: RunLike, *, out: PathLike, agent: AgentLike | None = None, force: bool = False) -> CalibrationResult:
    """Fit a rig's parameters so that the simulator reproduces a recorded run, and write the fitted rig to a file.

    At most the first 5,000 steps are used. The run may be unfinished. User code that the run refers to is not imported,
    unless `agent` names it.

    Args:
        run: A recorded `Run`, or the path of its directory.
        out: The path of the rig file to write.
        agent: The agent to use in the simulations. By default, the recorded agent is used if it is registered and can
            be built on this machine. Otherwise the simulations repeat the recorded actions or, in a domain whose
            actions are single decisions (quantum), use the default agent.
        force: Whether to overwrite `out` if it exists.

    Returns:
        The changed parameters, and the recorded metrics next to the simulated metrics before and after the fit.

    Raises:
        InputError: The run is unrecorded, corrupt or has no steps, its domain does not support calibration, `agent` is
            invalid, `out` is in use, or `out` exists and `force` is false.
        AgentError: The agent raised an exception.
        ActionError: The agent returned an invalid action in a simulation.
    """
    run = open_run(run)
    output_path = Path(out)
    with lock_output_file(output_path, force):
        return calibrate_rig(run, output_path, agent)
