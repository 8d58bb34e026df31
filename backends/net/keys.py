"""CURVE key files. Each file contains one key, as 40 characters of Z85."""

import os
import shlex
from pathlib import Path
from typing import Annotated, NamedTuple

import zmq
from msgspec import Meta
from zmq.utils import z85

from hwctl.core.errors import InputError
from hwctl.core.support import files

SECRET_KEY_FILE = "secret.key"
PublicKey = Annotated[str, Meta(min_length=40, max_length=40, description="a public key of 40 characters")]
_KEY_BYTES = 32
_GROUP_AND_OTHER_PERMISSIONS = 0o077


class KeyPair(NamedTuple):
    """A public and a secret CURVE key, both Z85-encoded."""

    public: str
    secret: str


def is_valid_key(text: str) -> bool:
    """Return whether `text` is the Z85 encoding of a CURVE key."""
    try:
        return len(z85.decode(text.encode())) == _KEY_BYTES
    except Exception:  # z85 raises three unrelated exception types.
        return False


def read_key_pair(path: Path) -> KeyPair:
    """Read the secret key in the file `path`, and derive its public key."""
    secret_key = read_key(path)
    return KeyPair(zmq.curve_public(secret_key.encode()).decode(), secret_key)


def read_key(path: Path) -> str:
    """Return the key in the file `path`, or raise `InputError` if the file is missing or invalid."""
    key = files.read_text(path).strip()
    if not is_valid_key(key):
        raise InputError(f"{path} does not contain a valid key; `hwctl deploy` and `hwctl serve` generate key files")
    return key


def find_exposed_keys(directory: Path) -> list[str]:
    """Return an error message for each secret key file under `directory` whose mode gives access to non-owners.

    The list is always empty on a non-POSIX system.
    """
    if os.name != "posix":
        return []
    return [
        f"other users can read a secret key; run chmod 600 {shlex.quote(str(path))}"
        for path in sorted(directory.rglob(SECRET_KEY_FILE))
        if path.stat().st_mode & _GROUP_AND_OTHER_PERMISSIONS
    ]


def ensure_key_pair(path: Path) -> KeyPair:
    """Generate the secret key file `path` with mode 600 if it is missing, and return its key pair."""
    if not path.exists():
        _, secret_key = zmq.curve_keypair()
        files.write_atomic(path, secret_key + b"\n", mode=0o600)
    return read_key_pair(path)
