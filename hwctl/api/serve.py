"""Serving of a backend to a controller on another machine."""

import threading

from hwctl.api.rigs import RigLike, load_rig
from hwctl.api.run import open_backend
from hwctl.core.config.rig import RigOverrides
from hwctl.core.errors import InputError
from hwctl.core.factory import BackendLike
from hwctl.core.options import convert
from hwctl.core.workload import Workload


def serve(
    rig: RigLike,
    backend: BackendLike = "sim",
    *,
    workload: Workload | None = None,
    set: RigOverrides | None = None,
    force: bool = False,
    stop: threading.Event | None = None,
) -> None:
    """Serve a backend over the network to controllers that use the `remote` backend, one controller at a time.

    The call blocks until `stop` is set or KeyboardInterrupt is raised, and then closes the backend in its safe state.
    The encryption keys for the connection are generated if they do not exist.

    Args:
        rig: The path of a rig file, the name of a built-in rig, or a loaded rig. Its `[backend.remote]` table sets the
            address to listen on and the key directory.
        backend: The backend to serve, as a registered name, `module:Class`, `file.py:Class` or a `Backend` subclass.
        workload: A workload to use instead of the one that the rig generates.
        set: Overrides of rig values, by dotted key.
        force: Whether the workload may overwrite existing output files, such as USB captures.
        stop: An event that another thread can set to stop the server.

    Raises:
        InputError: The rig, an override or `backend` is invalid, or `backend` is `"remote"`.
        BackendError: The server cannot listen on the address.
    """
    from hwctl.backends.remote.options import RemoteOptions
    from hwctl.backends.remote.server import serve_backend

    rig = load_rig(rig, set)
    if backend == "remote":
        raise InputError('the backend "remote" is for the controller; specify the backend to serve, such as sim')
    remote_options = convert(rig.backend_options.get("remote", {}), RemoteOptions, rig.path, "backend.remote")
    served_backend = open_backend(rig, backend, workload=workload, force=force)
    serve_backend(served_backend, remote_options, stop or threading.Event())
