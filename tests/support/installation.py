"""Installation of hwctl in a new virtual environment outside the checkout, as a user would do it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOMAINS = ("edge", "mesh", "quantum", "usb")
NEWEST_PYTHON = "python3.15"


def copy_working_tree():
    """Copy the project into the current directory, and return the copy's path.

    The copy includes uncommitted changes, but neither `.git` nor the files that match `.gitignore`.
    """
    ignored_patterns = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    ignore_function = shutil.ignore_patterns(".git", *ignored_patterns)
    return shutil.copytree(ROOT, Path("a clone").resolve(), symlinks=True, ignore=ignore_function)


def build_wheel():
    """Build a wheel from the project's working tree, write it to the current directory, and return its path."""
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", copy_working_tree()], check=True)
    return next(Path.cwd().glob("*.whl"))


def install_hwctl(url, extra="", constrained=True, other_packages=(), symlinks=True, python=NEWEST_PYTHON):
    """Install hwctl in a new virtual environment under the current directory.

    Args:
        url: The URL of the hwctl wheel or git repository to install.
        extra: The name of the optional dependency group to install, as in `hwctl[extra]`, or "" for none.
        constrained: If True, pip installs the dependency versions in constraints.txt. If False, it installs the latest.
        other_packages: Additional pip requirements to install with hwctl.
        symlinks: The value of git's `core.symlinks` while pip clones `url`. If False, git checks out symbolic links as
            plain files.
        python: The Python executable that creates the virtual environment.

    Returns:
        The environment's directory.
    """
    venv_directory = Path("venv").resolve()
    subprocess.run([python, "-m", "venv", venv_directory], check=True)
    constraint_arguments = ["-c", ROOT / "constraints.txt"] if constrained else []
    git_environment = {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": "core.symlinks",
        "GIT_CONFIG_VALUE_0": str(symlinks),
    }
    requirement = f"hwctl[{extra}] @ {url}" if extra else f"hwctl @ {url}"
    command = [venv_directory / "bin" / "pip", "install", "-q", *constraint_arguments, requirement, *other_packages]
    subprocess.run(command, check=True, env=os.environ | git_environment)
    return venv_directory


def run_read_only(venv, *arguments):
    """Run the `hwctl` command installed in `venv`, with `venv` mounted read-only. Return its standard output."""
    mount_command = ("unshare", "-rm", "sh", "-c", 'mount -o bind,ro "$0" "$0" && exec "$@"', venv)
    return subprocess.check_output([*mount_command, venv / "bin" / "hwctl", *arguments], text=True)


def can_run_default_agents(venv):
    """Run each domain's default agent with the hwctl in `venv`, and return whether every run recorded five steps.

    A run that exits with an error raises `subprocess.CalledProcessError`.
    """
    run_summaries = [json.loads(run_read_only(venv, "run", domain, "--steps", "5", "--json")) for domain in DOMAINS]
    return all(run["steps"] == 5 for run in run_summaries)
