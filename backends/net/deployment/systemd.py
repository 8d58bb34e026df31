"""The systemd unit of a daemon, which sandboxes the daemon and grants it the devices and paths that the rig lists."""

from typing import Annotated
from urllib.parse import quote

import msgspec
from msgspec import Meta

from hwctl.backends.net.config import DaemonConfig, HandlerConfig
from hwctl.core.options import Options

UNIT_FILE = "hwctl.service"
_DEFAULT_NODE_DIRECTORY = "/opt/hwctl/node"
_DEFAULT_VENV = "/opt/hwctl/venv"
_DirectoryPath = Annotated[
    str, Meta(pattern=r"^/[\w./@+-]+\Z", description="an absolute path without spaces, as in /opt/hwctl/node")
]
_BindPath = Annotated[
    str, Meta(pattern=r"^/[^\x00-\x1f\x7f\"\\:]+\Z", description='an absolute path without ", \\ or :')
]
_DeviceSpecifier = Annotated[
    str, Meta(pattern=r"^(/dev/|char-|block-)[\w./:@+-]+\Z", description="a path under /dev, or char-NAME")
]
_AccountName = Annotated[
    str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,30}\Z", description="the name of a user or a group")
]
_DEVICE_CLASSES = {
    "/dev/bus/usb": "char-usb_device",
    "/dev/dri": "char-drm",
    "/dev/snd": "char-alsa",
    "/dev/dma_heap": "char-dma_heap",
    "/dev/input": "char-input",
}
"""The device class by directory. Device numbers there can change, so systemd allows them only by driver name."""
_HARDENING_DIRECTIVES = """\
NoNewPrivileges=yes
CapabilityBoundingSet=
UMask=0077
ProtectSystem=strict
ProtectHome=tmpfs
PrivateTmp=yes
ProtectProc=invisible
ProtectClock=yes
ProtectHostname=yes
ProtectControlGroups=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
LockPersonality=yes
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
DevicePolicy=closed"""


class HostConfig(Options, frozen=True, omit_defaults=True):
    """The handlers, installation paths and systemd permissions of a node's machine.

    The values come from the rig's `[backend.zmq.every_node]` or `[backend.zmq.nodes.NAME]` table.
    """

    handlers: dict[str, str | HandlerConfig] = {}
    """The handlers to add to those of the rig. They replace handlers of the same name."""
    directory: _DirectoryPath | None = msgspec.field(default=None, name="folder")
    """The path at which the node's deployment directory is installed."""
    venv: _DirectoryPath | None = None
    """The path of the virtual environment that contains hwctl."""
    user: _AccountName | None = None
    """The user that runs the daemon. By default, systemd allocates a dynamic user."""
    groups: list[_AccountName] = []
    devices: list[_DeviceSpecifier] = []
    read_paths: list[_BindPath] = []
    write_paths: list[_BindPath] = []

    def __or__(self, overrides: HostConfig) -> HostConfig:
        """Return a config that combines this one with `overrides`.

        Lists are concatenated, and `handlers` are merged by name. Where both configs set the same handler or scalar
        field, the value in `overrides` is used.
        """
        return HostConfig(
            handlers=self.handlers | overrides.handlers,
            directory=overrides.directory or self.directory,
            venv=overrides.venv or self.venv,
            user=overrides.user or self.user,
            groups=self.groups + overrides.groups,
            devices=self.devices + overrides.devices,
            read_paths=self.read_paths + overrides.read_paths,
            write_paths=self.write_paths + overrides.write_paths,
        )


def render_unit_file(config: DaemonConfig, host: HostConfig) -> bytes:
    """Return the content of the systemd unit file for one node's daemon."""
    node_directory = host.directory or _DEFAULT_NODE_DIRECTORY
    venv_directory = host.venv or _DEFAULT_VENV
    lines = [
        "[Unit]",
        f"Description=hwctl {config.domain} node {_escape_specifiers(quote(config.id, safe=' '))}",
        "Wants=network-online.target",
        "After=network-online.target",
        "StartLimitIntervalSec=0",
        "\n[Service]",
        "Type=notify",
        f"WorkingDirectory={node_directory}",
        f"Environment=PATH={venv_directory}/bin:/usr/local/bin:/usr/bin:/bin HOME=%S/hwctl XDG_CACHE_HOME=%C/hwctl",
        f"LoadCredential=key:{node_directory}/{config.key_file}",
        f"LoadCredential=daemon.toml:{node_directory}/daemon.toml",
        "ExecStart=/usr/bin/env hwctl daemon ${CREDENTIALS_DIRECTORY}/daemon.toml"
        " --key-file ${CREDENTIALS_DIRECTORY}/key --directory .",
        "Restart=always",
        "RestartSec=2",
        "TimeoutStartSec=600",
        "WatchdogSec=60",
        "# Only the daemon gets SIGTERM, so that its workers can finish, and it outlives one that runs out of memory.",
        "KillMode=mixed",
        "OOMPolicy=continue",
        f"TimeoutStopSec={config.drain_s + 10:.0f}",
        f"User={host.user}" if host.user else "DynamicUser=yes",
        *(f"SupplementaryGroups={group}" for group in host.groups),
        "StateDirectory=hwctl",
        "CacheDirectory=hwctl",
        _HARDENING_DIRECTIVES,
        *_build_device_directives(host.devices),
        f"BindReadOnlyPaths={node_directory} -{venv_directory}",
        *(f'BindReadOnlyPaths="{_escape_specifiers(path)}"' for path in host.read_paths),
        *(f'BindPaths="{_escape_specifiers(path)}"' for path in host.write_paths),
        "\n[Install]",
        "WantedBy=multi-user.target\n",
    ]
    return "\n".join(lines).encode()


def _build_device_directives(device_paths: list[str]) -> list[str]:
    if not device_paths:
        return ["PrivateDevices=yes"]
    unique_specifiers = dict.fromkeys(map(_get_device_specifier, device_paths))
    return [f"DeviceAllow={specifier} rw" for specifier in unique_specifiers]


def _get_device_specifier(device_path: str) -> str:
    """Return the name by which systemd's `DeviceAllow=` grants access to `device_path`.

    For a path under a directory in `_DEVICE_CLASSES`, this is a device class, such as `char-usb_device`. Any other path
    is returned unchanged.
    """
    for directory, device_class in _DEVICE_CLASSES.items():
        if f"{device_path}/".startswith(f"{directory}/"):
            return device_class
    return device_path


def _escape_specifiers(text: str) -> str:
    return text.replace("%", "%%")
