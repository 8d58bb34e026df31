"""The options in a rig's `[backend.remote]` table, and the key files of the server and the controller."""

from pathlib import Path

from hwctl.backends.net.config import Address
from hwctl.backends.net.keys import SECRET_KEY_FILE, KeyPair, ensure_key_pair, read_key, read_key_pair
from hwctl.core.config.rig import Rig
from hwctl.core.errors import InputError
from hwctl.core.options import Options, PositiveSeconds
from hwctl.core.support import files

# The names of the two endpoints, which are also the names of their key directories.
SERVER = "server"
CONTROLLER = "controller"
_PEER_KEY_FILE_NAME = "other.pub"


class RemoteOptions(Options, frozen=True):
    """The options of the `remote` backend and of `hwctl serve`."""

    address: Address = "127.0.0.1:7500"
    """The address on which `hwctl serve` listens, and to which a controller connects."""
    keys: str = "remote-keys"
    """The directory that contains the key directories of both endpoints."""
    connect_s: PositiveSeconds = 10.0
    """The time for which a controller tries to connect, both initially and after a disconnect."""
    quiet_s: PositiveSeconds = 3.0
    """The idle timeout: the time that the server waits for the run's next request before it enters the safe state."""

    def get_key_directory(self, rig: Rig, endpoint: str) -> Path:
        """Return the key directory of the server or of the controller. `endpoint` is `SERVER` or `CONTROLLER`."""
        return rig.output_directory / self.keys / endpoint


def ensure_endpoint_keys(rig: Rig, options: RemoteOptions) -> None:
    """Generate the missing key pairs of the server and the controller, and give each the other's public key.

    Nothing is written if the server's key directory already contains the controller's public key, `other.pub`.
    """
    if (options.get_key_directory(rig, SERVER) / _PEER_KEY_FILE_NAME).exists():
        return
    # Each directory gets the secret key of its endpoint, and the public key of the other endpoint.
    for endpoint, other_endpoint in ((SERVER, CONTROLLER), (CONTROLLER, SERVER)):
        public_key = ensure_key_pair(options.get_key_directory(rig, endpoint) / SECRET_KEY_FILE).public
        files.write_atomic(
            options.get_key_directory(rig, other_endpoint) / _PEER_KEY_FILE_NAME, f"{public_key}\n".encode()
        )


def read_endpoint_keys(rig: Rig, options: RemoteOptions, endpoint: str) -> tuple[KeyPair, str]:
    """Return the key pair of `endpoint` (`SERVER` or `CONTROLLER`), and the public key of the other endpoint."""
    key_directory = options.get_key_directory(rig, endpoint)
    if not key_directory.is_dir():
        raise InputError(
            f"{key_directory} is missing; run `hwctl serve` on the machine with the hardware, "
            "and copy that directory from there"
        )
    return read_key_pair(key_directory / SECRET_KEY_FILE), read_key(key_directory / _PEER_KEY_FILE_NAME)
