"""Loading, creation and deployment of rigs."""

from dataclasses import replace
from pathlib import Path

from hwctl.core import registry
from hwctl.core.capabilities import RigGenerator
from hwctl.core.config.rig import Rig, RigOverrides
from hwctl.core.config.rig import load_rig as read_rig_file
from hwctl.core.errors import InputError
from hwctl.core.factory import build_backend, check_backend_options, create_agent_factories
from hwctl.core.support import files
from hwctl.core.support.files import PathLike
from hwctl.domains.tasks.deployment import Deployer

RigLike = Rig | PathLike
"""A loaded rig, the path of a rig file, or the name of a built-in rig."""


def load_rig(rig: RigLike, set: RigOverrides | None = None) -> Rig:
    """Load and validate a rig, the TOML description of a system with its workload, faults, backends and agent.

    Args:
        rig: The path of a rig file, or the name of a built-in rig. A rig that is already loaded is returned unchanged.
        set: Overrides of rig values, by dotted key, such as `{"system.period_s": 1.0}`. They cannot be applied to a rig
            that is already loaded.

    Returns:
        The rig, with its tables read and its defaults filled in.

    Raises:
        InputError: The rig does not exist, one of its keys, values or tables is invalid, or `set` is given with a
            loaded rig.
    """
    if isinstance(rig, Rig):
        if set:
            raise InputError("the rig is already loaded; pass `set` to load_rig instead")
        return rig
    loaded_rig = read_rig_file(rig, set)
    check_backend_options(loaded_rig)
    if loaded_rig.agent_options:
        # Validate only the file's [agent] table. The `agent.*` overrides may be meant for another agent.
        create_agent_factories(replace(loaded_rig, agent_settings={}), [loaded_rig.agent])
    return loaded_rig


def init(domain: str, path: PathLike | None = None, *, device: str | None = None, force: bool = False) -> Path:
    """Write a commented rig file to use as a starting point.

    Args:
        domain: The name of a domain, such as `"edge"`, `"mesh"`, `"quantum"` or `"usb"`.
        path: The file to write, or an existing directory in which to write `DOMAIN.toml`. Defaults to the current
            directory.
        device: The devices to generate the rig for: `VID:PID` of an attached USB device, or comma-separated names of
            quantum devices. By default, the domain's built-in rig is copied.
        force: Whether to overwrite the file if it exists.

    Returns:
        The path of the written file.

    Raises:
        InputError: `domain` or `device` is invalid, the domain does not support `device`, or the file exists and
            `force` is false.
        BackendError: The device is not attached or cannot be accessed.
    """
    loaded_domain = registry.load_domain(domain)
    template_path = loaded_domain.rigs / f"{domain}.toml"
    output_path = Path(template_path.name if path is None else path)
    if output_path.is_dir():
        output_path /= template_path.name
    if output_path.exists() and not force:
        raise InputError(f"{output_path} exists; choose another path, or use --force to replace it")
    if device is None:
        rig_content = template_path.read_bytes()
    else:
        backend_class = registry.load_plugin("backend", loaded_domain.device_backend, domain)
        if not isinstance(backend_class, RigGenerator):
            raise InputError(f'the domain "{domain}" does not support --device')
        rig_content = backend_class.generate_rig_text(device).encode()
    files.write_atomic(output_path, rig_content)
    return output_path


def deploy(rig: RigLike, out: PathLike | None = None, *, set: RigOverrides | None = None, force: bool = False) -> Path:
    """Write the encryption keys and configuration files for running a rig's daemons on separate machines.

    Files are written for each node, for the controller and for a client. Each node also gets a systemd unit. Existing
    keys are always kept.

    Args:
        rig: The path of a rig file, the name of a built-in rig, or a loaded rig. Its `backend.zmq.addresses` must have
            an address for every node.
        out: The directory to write to. Defaults to `backend.zmq.deployment`, which is `deploy/` next to the rig file.
        set: Overrides of rig values, by dotted key.
        force: Whether to overwrite generated files that have been edited since they were written.

    Returns:
        The path of the deployment directory.

    Raises:
        InputError: The rig is invalid or lacks a node's address, its domain has no daemons, or a generated file has
            been edited and `force` is false.
    """
    rig = load_rig(rig, set)
    backend = build_backend(rig, rig.domain.live_backend or "sim")
    if not isinstance(backend, Deployer):
        raise InputError(f'domain "{rig.domain.name}" has no daemons to deploy; for remote access, use `hwctl serve`')
    return backend.deploy(None if out is None else Path(out), force)
