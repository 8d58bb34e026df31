"""File input with size limits and clear error messages, and atomic file output."""

import io
import os
import tomllib
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from hwctl.core.errors import FileError, InputError, OutputExistsError

PathLike = str | os.PathLike[str]
MAX_FILE_BYTES = 64_000_000
_BACKSLASH_HINT = "in a path, write / and not \\"


def split_path_selector(path: Path) -> tuple[Path, str]:
    """Split a `path` such as `sites.xlsx:May` or `agent.py:Class` into the file and the text after the colon."""
    file_name, _, selector = path.name.partition(":")
    return path.parent / file_name, selector


def check_file_size(path: Path, max_bytes: int = MAX_FILE_BYTES) -> None:
    """Raise InputError if the file at `path` is inaccessible or larger than `max_bytes`."""
    try:
        size_bytes = path.stat().st_size
    except (OSError, ValueError) as error:
        if "\\" in str(path) or not str(path).isprintable():
            raise InputError(f"there is no file {str(path)!r}; {_BACKSLASH_HINT}") from None
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if size_bytes > max_bytes:
        raise FileError(path, f"the file is larger than the limit of {max_bytes // 10**6:,} MB")


def read_bytes(path: Path) -> bytes:
    """Read the file or pipe at `path`, or raise InputError if it is unreadable or too large."""
    check_file_size(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)  # the size of a pipe is unknown until it is read
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise FileError(path, f"the file is larger than the limit of {MAX_FILE_BYTES // 10**6} MB")
    return content


def read_text(path: Path) -> str:
    """Read the UTF-8 file or pipe at `path`, or raise InputError if it is unreadable, too large or not UTF-8."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise FileError(path, "the file is not UTF-8 text; save it as UTF-8") from None


def read_toml(path: Path, newest_format: int) -> dict[str, Any]:
    """Parse a TOML file and return its content without the optional `format` key.

    Returns:
        The top-level table.

    Raises:
        InputError: If the file is unreadable or invalid, or its format version is not from 1 to `newest_format`.
    """
    try:
        content = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}{_format_toml_hint(error)}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    check_format(path, content.pop("format", 1), newest_format)
    return content


def _format_toml_hint(error: tomllib.TOMLDecodeError) -> str:
    """Return the likely cause of `error` as a suffix for its message, or an empty string."""
    if "Unescaped" in error.msg or "hex value" in error.msg:
        return f"; {_BACKSLASH_HINT}"
    if error.doc.startswith("```", error.pos):
        return "; remove the Markdown code fence"
    error_character = error.doc[error.pos : error.pos + 1]
    if not error_character.isascii():
        return f"; the character there is U+{ord(error_character):04X} {unicodedata.name(error_character, '')}".rstrip()
    return ""


def read_json[T](path: Path, target_type: type[T], newest_format: int | None = None) -> T:
    """Read a JSON file that hwctl wrote.

    Args:
        path: The file to read.
        target_type: The type to convert the content to.
        newest_format: The highest supported value of the file's `format` key, or None if the file has no such key.

    Returns:
        The content as a `target_type`.

    Raises:
        InputError: If the file is unreadable or damaged, or has an unsupported format.
    """
    try:
        content = msgspec.json.decode(path.read_bytes(), type=dict)
        if newest_format:
            check_format(path, content.get("format"), newest_format)
        return msgspec.convert(content, target_type)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def check_writable(path: Path, force: bool) -> None:
    """Check that `path` can be used as an output file. `force` allows an existing file to be replaced.

    Raises:
        InputError: If `path` is a directory, or one of its ancestors is a regular file.
        OutputExistsError: If `path` exists and `force` is false.
    """
    if path.is_dir() or any(parent.is_file() for parent in path.parents):
        raise InputError(f"{path} cannot be a file, as it is a directory or lies under a file; choose another path")
    if path.exists() and not force:
        raise OutputExistsError(path)


def check_format(path: Path, version: object, newest_format: int) -> None:
    """Check that `version`, the value of the `format` key in the file `path`, is a supported format version.

    Raises:
        InputError: If `version` is not an integer from 1 to `newest_format`.
    """
    if type(version) is not int or version < 1:
        actual_description = "missing" if version is None else repr(version)
        expected_description = "1" if newest_format == 1 else f"an integer from 1 to {newest_format}"
        raise InputError(f'{path}: "format" is {actual_description}; expected {expected_description}')
    if version > newest_format:
        raise InputError(f"{path} has format {version}, and this hwctl reads up to {newest_format}; upgrade hwctl")


@contextmanager
def open_atomic(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Open a temporary file, which is synced and renamed to `path` if the block succeeds.

    Args:
        path: The file to create or replace. Missing parent directories are created.
        mode: The permissions of the file, before the umask is applied.

    Yields:
        The temporary file, open for binary writing.

    Raises:
        OSError: If the file cannot be written, for example on a full disk. Its `filename` is `path`.
    """
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.filename not in (None, *map(str, (temporary_path, *path.parents))):
            raise  # the block failed on another file
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_atomic(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Atomically create or replace the file `path` with `content`. Its permissions are `mode & ~umask`."""
    with open_atomic(path, mode) as file:
        file.write(content)
