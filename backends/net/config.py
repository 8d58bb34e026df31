"""The config files of daemons and clients. A path in a config file is relative to the directory of that file."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import tomli_w
from msgspec import Meta

from hwctl.backends.net.keys import SECRET_KEY_FILE, PublicKey, is_valid_key
from hwctl.backends.net.protocol.server_connections import Role
from hwctl.core.options import Options, PositiveSeconds, Seconds, convert
from hwctl.core.support.files import read_toml

FORMAT_VERSION = 1
DEFAULT_DRAIN_S = 60.0
DEFAULT_MAX_QUEUE_BYTES = 16_000_000
ByteCount = Annotated[int, Meta(ge=1, description="a number of bytes")]
_PORT_PATTERN = r"([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
"""A port number from 1 to 65535."""
Address = Annotated[
    str,
    Meta(
        pattern=rf"^(\w[\w.-]*|\[[0-9a-fA-F:.]+\]):{_PORT_PATTERN}\Z", description='host:port, as in "192.0.2.11:7400"'
    ),
]


class HandlerConfig(Options, frozen=True):
    """The configuration of a handler, which is the callable that executes one type of task."""

    call: str
    """`module:name` or `file.py:name` of a function, or of a class that each worker instantiates once and calls."""
    timeout_s: PositiveSeconds = 60.0
    """The maximum execution time of one task. The daemon replaces a worker that exceeds it."""
    options: dict[str, Any] = {}
    """The keyword arguments for every call of the function, or for the constructor of the class."""


class PeerConfig(Options, frozen=True, omit_defaults=True):
    """The address and public key of a daemon to connect to."""

    address: Address
    public_key: PublicKey
    emulated_delay_s: Seconds = 0.0
    """The delay to add to each task that is forwarded to this daemon."""

    def __post_init__(self) -> None:
        _validate_keys([self.public_key])


class DaemonConfig(Options, frozen=True, kw_only=True):
    """The content of `daemon.toml`: a node's listen address, workers, limits, handlers and authorised keys."""

    domain: str
    id: str
    listen: Address = "127.0.0.1:7400"
    key_file: str = SECRET_KEY_FILE
    workers: Annotated[int, Meta(ge=1, le=4096, description="an integer from 1 to 4096")] = 1
    max_wait_s: PositiveSeconds = 30.0
    """The longest expected queueing time at which the daemon still accepts a task."""
    drain_s: Seconds = DEFAULT_DRAIN_S
    """The time that the daemon has to finish its tasks after a termination signal."""
    max_queue_bytes: ByteCount = DEFAULT_MAX_QUEUE_BYTES
    handlers: dict[str, str | HandlerConfig] = {}
    peers: dict[str, PeerConfig] = {}
    clients: dict[str, PublicKey] = {}
    controllers: dict[str, PublicKey] = {}
    options: dict[str, Any] = {}
    """The domain-specific options."""

    def __post_init__(self) -> None:
        peer_keys = [peer.public_key for peer in self.peers.values()]
        _validate_keys([*self.clients.values(), *self.controllers.values(), *peer_keys])

    @property
    def authorised_keys(self) -> dict[str, tuple[Role, str]]:
        """A mapping from each public key that may connect to its owner's (role, name) pair."""
        keys_by_role: dict[Role, dict[str, str]] = {
            "client": self.clients,
            "controller": self.controllers,
            "peer": {name: peer.public_key for name, peer in self.peers.items()},
        }
        return {
            public_key: (role, name)
            for role, keys_by_name in keys_by_role.items()
            for name, public_key in keys_by_name.items()
        }


class ClientConfig(Options, frozen=True, kw_only=True):
    """The content of `client.toml` or `controller.toml`: the secret key file, and the daemons to connect to."""

    key_file: str = SECRET_KEY_FILE
    nodes: Annotated[dict[str, PeerConfig], Meta(min_length=1)]


def normalise_handlers(handlers: dict[str, str | HandlerConfig]) -> dict[str, HandlerConfig]:
    """Return a copy of `handlers` in which each string is converted to a `HandlerConfig`."""
    return {name: HandlerConfig(handler) if isinstance(handler, str) else handler for name, handler in handlers.items()}


def read_config[Config: Options](path: Path, config_class: type[Config]) -> Config:
    """Parse a TOML file into an instance of `config_class`. Raise `InputError` if the file is missing or invalid."""
    return convert(read_toml(path, FORMAT_VERSION), config_class, path)


def encode_config(config: Options) -> bytes:
    """Encode a config as TOML, with a `format` key for the file format version."""
    return tomli_w.dumps({"format": FORMAT_VERSION} | msgspec.to_builtins(config)).encode()


def _validate_keys(public_keys: list[str]) -> None:
    for public_key in public_keys:
        if not is_valid_key(public_key):
            raise ValueError(f'"{public_key}" is not a public key')
        if public_keys.count(public_key) > 1:
            raise ValueError(f'the key "{public_key}" is listed twice, but a key can have only one role')
