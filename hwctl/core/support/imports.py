"""Importing of user code that is specified as `module:object` or `file.py:object`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self, override

from hwctl.core.errors import InputError, format_suggestion
from hwctl.core.support import user_modules
from hwctl.core.support.file_access import FileAccessLog
from hwctl.core.support.user_errors import UserCodeGuard


class ImportReference(NamedTuple):
    """An object in a module or in a source file. `str` gives the text form, `module:name` or `file.py:name`."""

    source: str | Path
    """The name of the module, or the path of the file."""
    name: str

    @classmethod
    def match(cls, text: str) -> Self | None:
        """Parse `text`, or return None if it is not an import reference."""
        source, _, name = text.rpartition(":")
        if not source or not name:
            return None
        return cls(Path(source) if source.endswith(".py") else source, name)

    @property
    def path(self) -> Path | None:
        """The source file, or None if the reference names a module."""
        return self.source if isinstance(self.source, Path) else None

    def map_path(self, transform: Callable[[Path], Path]) -> Self:
        """Return a copy in which `transform` is applied to the source file, if there is one."""
        return self._replace(source=transform(self.path)) if self.path else self

    @override
    def __str__(self) -> str:
        return f"{self.source}:{self.name}"


def import_object(spec: str | ImportReference, base_directory: Path) -> Any:
    """Import an object from a module or a file. User modules are imported again if their files have changed.

    Args:
        spec: `module:name` or `file.py:name`.
        base_directory: The directory that `file.py` is resolved against.

    Returns:
        The module attribute that `spec` names after the colon.

    Raises:
        InputError: If `spec` is malformed, the import fails, or the module has no such attribute.
    """
    reference = ImportReference.match(spec) if isinstance(spec, str) else spec
    if reference is None:
        raise InputError(f'"{spec}" is not an import reference; expected module:name or file.py:name')
    source, attribute_name = reference
    if isinstance(source, Path):
        if not (base_directory / source).is_file():
            raise InputError(f"{base_directory / source}: No such file")
    elif (base_directory / f"{source}.py").is_file() and source.isidentifier() and not importlib.util.find_spec(source):
        raise InputError(f'there is no module "{source}"; for the file, write {source}.py:{attribute_name}')
    user_modules.refresh_modules()
    with UserCodeGuard(InputError, f"cannot import {source}"), FileAccessLog():
        if isinstance(source, Path):
            module = _import_file((base_directory / source).resolve())
        else:
            module = importlib.import_module(source)
    if not hasattr(module, attribute_name):
        public_names = (key for key in vars(module) if not key.startswith("_"))
        raise InputError(f'{source} has no "{attribute_name}"; {format_suggestion(attribute_name, public_names)}')
    return getattr(module, attribute_name)


def _import_file(path: Path) -> ModuleType:
    user_modules.set_import_priority(path.parent)
    # The module name encodes the full path, so that a user's agents.py or random.py shadows no other module.
    encoded_path = "".join(character if character.isalnum() else f"_{ord(character):x}" for character in str(path))
    module_name = f"hwctl_file_{encoded_path}"
    if module_name not in sys.modules:
        loader = user_modules.TrackingLoader(module_name, str(path))
        module_spec = importlib.util.spec_from_file_location(module_name, path, loader=loader)
        assert module_spec
        sys.modules[module_name] = importlib.util.module_from_spec(module_spec)
        try:
            loader.exec_module(sys.modules[module_name])
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]
