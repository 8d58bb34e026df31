"""Checkpoint files in the safetensors format, which contain arrays and never code."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from hwctl.core.errors import InputError
from hwctl.core.support import files
from hwctl.core.support.file_access import record_native_read
from hwctl.core.training.array_specs import ArraySpec, find_array_mismatch

FORMAT = 1
MAX_CHECKPOINT_BYTES = 1_000_000_000
_HEADER_LENGTH_STRUCT = struct.Struct("<Q")
"""The first field of a safetensors file: the length of the JSON header that follows it."""
_HEADER_ALIGNMENT_BYTES = 8


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file."""

    path: Path
    """The file that was read."""
    arrays: dict[str, Any]
    """The NumPy arrays by name. All their values are finite."""

    def check_arrays(self, specs: dict[str, ArraySpec]) -> None:
        """Check the shapes and dtypes of arrays.

        Args:
            specs: The required arrays, by name. The checkpoint may have others too.

        Raises:
            InputError: If an array is missing, has another shape, or is non-empty and has another dtype. The message
                names the file and the array.
        """
        if mismatch_message := find_array_mismatch(self.arrays, specs):
            raise InputError(f"{self.path} is damaged: {mismatch_message}")


def write_checkpoint(path: Path, arrays: dict[str, Any], identity: str) -> None:
    """Atomically write `arrays` to the safetensors file `path`.

    `identity` names the type of agent that the checkpoint is for. It is stored in the file's metadata, and
    `read_checkpoint` rejects the file if it is given a different identity.
    """
    # safetensors copies an array's memory as it is, which would reorder the elements of a transposed array.
    arrays = {array_name: np.asarray(array, order="C") for array_name, array in arrays.items()}
    safetensors_bytes = save(arrays, metadata={"format": str(FORMAT), "purpose": identity})
    files.write_atomic(path, _sort_header(safetensors_bytes))


def _sort_header(content: bytes) -> bytes:
    """Return the safetensors file `content` with its header keys sorted, so that equal checkpoints are identical."""
    [header_length_bytes] = _HEADER_LENGTH_STRUCT.unpack_from(content)
    data_offset = _HEADER_LENGTH_STRUCT.size + header_length_bytes
    sorted_header_json = msgspec.json.encode(
        msgspec.json.decode(content[_HEADER_LENGTH_STRUCT.size : data_offset]), order="sorted"
    )
    sorted_header_json += b" " * (-len(sorted_header_json) % _HEADER_ALIGNMENT_BYTES)
    return _HEADER_LENGTH_STRUCT.pack(len(sorted_header_json)) + sorted_header_json + content[data_offset:]


def read_checkpoint(path: Path, identity: str) -> Checkpoint:
    """Read a checkpoint.

    Args:
        path: The checkpoint file.
        identity: The identity that the checkpoint must have been written with.

    Returns:
        The checkpoint, whose shapes and dtypes the caller must check.

    Raises:
        InputError: If the file is unreadable, too large or damaged, or has another identity or a newer format.
    """
    files.check_file_size(path, MAX_CHECKPOINT_BYTES)
    record_native_read(path)
    try:
        with safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call, unused-ignore]
            metadata = file.metadata() or {}
            stored_identity = metadata["purpose"]
            format_version = metadata["format"]
            files.check_format(path, int(format_version) if format_version.isdecimal() else format_version, FORMAT)
            if stored_identity != identity:
                raise InputError(f"{path} is a checkpoint of {stored_identity}, not of {identity}; train a new one")
            return Checkpoint(path, {array_name: _read_array(path, file, array_name) for array_name in file.keys()})  # noqa: SIM118
    except OSError:
        raise InputError(f"{path} cannot be read") from None
    except (SafetensorError, KeyError) as error:
        if not path.stat().st_size:
            raise InputError(f"{path} is empty; expected a checkpoint from `hwctl train`") from None
        if isinstance(error, SafetensorError) and _has_safetensors_prefix(path):
            raise InputError(f"{path} is truncated or damaged") from None
        raise InputError(f"{path} is not a checkpoint from `hwctl train`") from None


def _read_array(path: Path, file: Any, array_name: str) -> Any:
    """Read the array `array_name` from `file`, the open checkpoint at `path`, and check that its values are finite."""
    try:
        array = file.get_tensor(array_name)
    except TypeError, AttributeError, SafetensorError:  # NumPy lacks some safetensors dtypes, such as bfloat16
        dtype = file.get_slice(array_name).get_dtype()
        raise InputError(f'{path} is damaged: array "{array_name}" has the unsupported dtype {dtype}') from None
    if not np.isfinite(array).all():
        raise InputError(f'{path} is damaged: array "{array_name}" has values that are not finite')
    return array


def _has_safetensors_prefix(path: Path) -> bool:
    """Return whether the file at `path` starts like a safetensors file.

    Bytes 4 to 7, the high half of the header length, must be zero. Byte 8 must be `{`. In a truncated file, only the
    bytes that exist are compared. A file of fewer than 5 bytes never matches.
    """
    with path.open("rb") as file:
        file.seek(4)  # the low half of the length can have any value
        signature_bytes = file.read(5)
    return bool(signature_bytes) and b"\0\0\0\0{".startswith(signature_bytes)
