"""The keys and configs of a cluster on disk: a directory for each node, one for the controller and one for clients."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from hwctl.backends.net.config import (
    ClientConfig,
    DaemonConfig,
    HandlerConfig,
    PeerConfig,
    encode_config,
    normalise_handlers,
)
from hwctl.backends.net.keys import SECRET_KEY_FILE, ensure_key_pair
from hwctl.core.errors import InputError
from hwctl.core.support import files
from hwctl.core.support.imports import ImportReference

_CHECKSUM_FILE = ".written"
"""The file that lists the checksums of the generated files, in order to detect manual edits."""


class NodeDeployment(NamedTuple):
    """The config, peer list and extra files of one node, from which `Deployment.write` generates its directory."""

    config: DaemonConfig
    """The daemon configuration, without `peers`, `clients` and `controllers`."""
    peer_delays_s: dict[str, float]
    """The link delay to emulate, by peer name. It has an entry for every peer."""
    extra_files: dict[str, bytes] = {}
    """The content of further files in the node's directory, by file name."""


class Deployment:
    """A directory of generated keys and config files for a cluster's nodes, controller and clients."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.controller_config_path = directory / "controller" / "controller.toml"
        self.client_config_path = directory / "client" / "client.toml"

    def get_daemon_config_path(self, node: str) -> Path:
        """Return the path of a node's `daemon.toml`. Its directory name is the percent-encoded node name."""
        directory_name = quote(node, safe="").replace(".", "%2E")
        return self.directory / "nodes" / directory_name / "daemon.toml"

    def write(self, nodes: Mapping[str, NodeDeployment], force: bool = False) -> None:
        """Write the config files, and generate the keys that do not exist yet.

        Args:
            nodes: The deployment of each node, by node name.
            force: Whether to overwrite files that were edited after they were generated.

        Raises:
            InputError: A file has been edited, and `force` is false.
        """
        contents_by_path = self._build_file_contents(nodes)
        checksum_path = self.directory / _CHECKSUM_FILE
        previous_checksums = set(files.read_text(checksum_path).split()) if checksum_path.exists() else set()
        for path, content in contents_by_path.items():
            if force or not path.exists():
                continue
            checksum = _compute_checksum(path.read_bytes())
            if checksum not in previous_checksums and checksum != _compute_checksum(content):
                raise InputError(f"{path} has been edited; use --force to replace it (keys are always kept)")
        for path, content in contents_by_path.items():
            # A config can contain a handler's secrets, so systemd passes it to the service as a credential.
            file_mode = 0o600 if path.suffix == ".toml" else 0o644
            files.write_atomic(path, content, file_mode)
            # The service runs as another user, so the permissions must not depend on the umask.
            path.chmod(file_mode)
            path.parent.chmod(0o755)
        files.write_atomic(checksum_path, "\n".join(map(_compute_checksum, contents_by_path.values())).encode())

    def _build_file_contents(self, nodes: Mapping[str, NodeDeployment]) -> dict[Path, bytes]:
        """Build the content of each config file and of each node's `extra_files`, without writing them.

        The configs contain public keys, so any missing secret key file is generated and written first.

        Returns:
            The content of each file, by path.
        """
        controller_public_key = _ensure_public_key(self.controller_config_path)
        client_public_key = _ensure_public_key(self.client_config_path)
        peer_configs = {
            node_name: PeerConfig(node.config.listen, _ensure_public_key(self.get_daemon_config_path(node_name)))
            for node_name, node in nodes.items()
        }
        client_config_content = encode_config(ClientConfig(nodes=peer_configs))
        contents_by_path = {
            self.controller_config_path: client_config_content,
            self.client_config_path: client_config_content,
        }
        for node_name, node in nodes.items():
            node_peer_configs = {
                peer_name: replace(peer_configs[peer_name], emulated_delay_s=delay_s)
                for peer_name, delay_s in node.peer_delays_s.items()
            }
            daemon_config = replace(
                node.config,
                peers=node_peer_configs,
                clients={"client": client_public_key},
                controllers={"controller": controller_public_key},
            )
            config_path = self.get_daemon_config_path(node_name)
            contents_by_path[config_path] = encode_config(daemon_config)
            for file_name, content in node.extra_files.items():
                contents_by_path[config_path.with_name(file_name)] = content
        return contents_by_path


def resolve_handler_paths(handlers: dict[str, str | HandlerConfig], rig_path: Path) -> dict[str, HandlerConfig]:
    """Return the handlers with their file paths made absolute. Relative paths start from the rig's directory.

    Raises:
        InputError: If a handler reference is malformed, or its file does not exist.
    """
    resolved_handlers = normalise_handlers(handlers)
    for handler_name, handler in resolved_handlers.items():
        reference = ImportReference.match(handler.call)
        if reference is None:
            raise InputError(
                f'{rig_path}: the handler "{handler_name}" is "{handler.call}"; expected file.py:name or module:name'
            )
        if reference.path:
            source_path = rig_path.parent / reference.path
            if not source_path.is_file():
                raise InputError(
                    f'{rig_path}: the handler "{handler_name}" is in {source_path}, but there is no such file'
                )
            resolved_handlers[handler_name] = replace(
                handler, call=str(ImportReference(source_path.resolve(), reference.name))
            )
    return resolved_handlers


def bundle_handler_files(node: NodeDeployment) -> NodeDeployment:
    """Return a copy of `node` whose `extra_files` are its handlers' `.py` files, for use on another machine.

    The handlers of the copy refer to those files by file name instead of by absolute path.

    Raises:
        InputError: Two different handler files have the same file name.
    """
    handlers = normalise_handlers(node.config.handlers)
    source_paths: dict[str, Path] = {}
    for handler_name, handler in handlers.items():
        reference = ImportReference.match(handler.call)
        if reference and (source_path := reference.path):
            first_path = source_paths.setdefault(source_path.name, source_path)
            if first_path != source_path:
                raise InputError(f"the handler files {first_path} and {source_path} need different names")
            handlers[handler_name] = replace(handler, call=str(ImportReference(Path(source_path.name), reference.name)))
    source_contents = {file_name: source_path.read_bytes() for file_name, source_path in source_paths.items()}
    return NodeDeployment(replace(node.config, handlers=handlers), node.peer_delays_s, source_contents)


def _ensure_public_key(config_path: Path) -> str:
    return ensure_key_pair(config_path.with_name(SECRET_KEY_FILE)).public


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
