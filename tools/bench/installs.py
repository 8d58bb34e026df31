"""Check that every domain's default agent runs after each way of installing hwctl on the newest Python."""

import subprocess
import sys
import tempfile
from contextlib import chdir
from typing import NamedTuple

from hwctl.cli.display import print_table
from tests.support import installation


class InstallCase(NamedTuple):
    source: str
    """Where hwctl is installed from."""
    constrained: bool
    """Whether the dependencies have the versions in constraints.txt, instead of the latest ones."""


CASES_BY_EXTRA = {
    "": InstallCase("wheel", constrained=False),
    "quantum": InstallCase("git", constrained=False),
    "all": InstallCase("git", constrained=False),
    "dask": InstallCase("git, no symlinks", constrained=True),
    "learn": InstallCase("git", constrained=True),
    "pennylane": InstallCase("wheel", constrained=True),
    "pennylane-qiskit": InstallCase("wheel", constrained=False),
}
TESTS_BY_EXTRA = {
    "": [
        "core",
        "domains/edge",
        "domains/usb",
        "backends/usb/test_sim.py",
        "reporting",
        "project/test_stored_formats.py",
    ],
    "quantum": ["domains/quantum", "backends/quantum", "qpu", "api/test_circuits.py", "api/test_primitives.py"],
    "all": ["gym/test_edge.py", "agents/learn", "agents/vqc/test_layer.py"],
}
"""The paths under tests/ that also run when the dependencies have their latest versions."""


def verify_installation(extra: str, case: InstallCase) -> bool:
    """Install hwctl with `extra` in a new virtual environment, and return whether the installation works.

    The check runs every domain's default agent. If `case.constrained` is false, pip installs the latest dependency
    versions, and the check also runs the tests that `TESTS_BY_EXTRA` lists for `extra`.
    """
    package_url = installation.build_wheel().as_uri() if case.source == "wheel" else f"git+{installation.ROOT.as_uri()}"
    test_paths = []
    if not case.constrained:
        test_paths = [installation.ROOT / "tests" / path for path in TESTS_BY_EXTRA.get(extra, ())]
    # The qiskit-aer that pennylane-qiskit requires has no build for the newest Python.
    python_executable = sys.executable if extra == "pennylane-qiskit" else installation.NEWEST_PYTHON
    venv_directory = installation.install_hwctl(
        package_url,
        extra,
        constrained=case.constrained,
        other_packages=["pytest", "hypothesis"] if test_paths else [],
        symlinks="no symlinks" not in case.source,
        python=python_executable,
    )
    if not installation.can_run_default_agents(venv_directory):
        return False
    if not test_paths:
        return True
    pytest_process = subprocess.run(
        [venv_directory / "bin" / "pytest", "-q", *test_paths], stdout=sys.stderr, check=False
    )
    return pytest_process.returncode == 0


def main() -> None:
    """Test an installation of each package extra in `sys.argv`, or of all extras. Exit with status 1 if any fails."""
    rows = []
    for extra in sys.argv[1:] or CASES_BY_EXTRA:
        case = CASES_BY_EXTRA[extra]
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            status_text = "passes" if verify_installation(extra, case) else "FAILS"
        row = [case.source, extra or "none", "tested" if case.constrained else "newest", status_text]
        print(*row, sep=", ", file=sys.stderr)
        rows.append(row)
    print_table("Installations", ("from", "extra", "versions", ""), rows, text_column_count=4)
    sys.exit(any("FAILS" in row for row in rows))


if __name__ == "__main__":
    main()
