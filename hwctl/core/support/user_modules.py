"""Tracking of the user's imported modules, so that they are imported again after a file that they read has changed."""

import ast
import importlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, override

from hwctl.core.support import file_access

_tracked_modules: dict[str, ModuleType] = {}
"""The modules that can be unloaded, by source path."""
_shadowed_modules: dict[Path, dict[str, ModuleType]] = {}
"""For each directory that a file was imported from, its modules that another directory displaced from `sys.modules`."""


class TrackingLoader(SourceFileLoader):
    """A loader that records the version of a module's source, and the files that the module reads on import."""

    @override
    def get_code(self, fullname: str) -> CodeType | None:
        # Python compares whole seconds and sizes, so it would use outdated bytecode after a quick edit.
        bytecode_path = Path(cache_from_source(self.path))
        try:
            if bytecode_path.stat().st_mtime_ns > Path(self.path).stat().st_ctime_ns:
                return super().get_code(fullname)
            bytecode_path.unlink()
        except FileNotFoundError:
            pass
        except OSError:
            return self.source_to_code(self.get_data(self.path), self.path)
        return super().get_code(fullname)

    @override
    def exec_module(self, module: ModuleType) -> None:
        source_path = str(Path(self.path).absolute())
        file_access.clear_module_files(source_path)
        file_access.add_module_file(source_path, source_path)
        _tracked_modules[source_path] = module
        with file_access.FileAccessLog():
            super().exec_module(module)
        _track_imports(source_path, module)


class _UserModuleFinder:
    """An import finder that assigns `TrackingLoader` to user modules.

    It does so while a `FileAccessLog` is active, and for modules under a directory in `list_import_directories`.
    """

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return the same spec as `PathFinder`, with its loader replaced if the module is to be tracked."""
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and file_access.is_user_path(spec.origin):
            source_path = Path(spec.origin)
            if file_access.is_recording() or any(map(source_path.is_relative_to, _shadowed_modules)):
                spec.loader = TrackingLoader(name, spec.origin)
                file_access.record_import(spec.origin)
        elif spec is None and file_access.is_recording():  # An optional module may be created later.
            for directory in sys.path if path is None else path:
                file_access.record_missing_module(directory, name.rpartition(".")[2])
        return spec


def list_import_directories() -> list[Path]:
    """Return the directories of user files that were added to `sys.path`."""
    return list(_shadowed_modules)


def register_import_directories(directories: list[Path]) -> None:
    """Make `set_import_priority` aware of `directories`, which this process may have inherited in `sys.path`."""
    for directory in directories:
        _shadowed_modules.setdefault(directory, {})


@file_access.suspend_recording()
def set_import_priority(directory: Path) -> None:
    """Make imports prefer the modules in `directory` to same-named modules from the directories of other user files."""
    other_directories = [other_directory for other_directory in _shadowed_modules if other_directory != directory]
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    _shadowed_modules.setdefault(directory, {})
    if not other_directories:
        return
    earlier_entries = set(sys.path[: sys.path.index(str(directory))])
    for path_entry in set(map(str, other_directories)) & earlier_entries:
        sys.path.remove(path_entry)
        sys.path.append(path_entry)
    sibling_names = {path.stem for path in directory.iterdir()}
    for module_name, module in list(sys.modules.items()):
        top_level_name = module_name.partition(".")[0]
        if top_level_name not in sibling_names:
            continue
        module_path = Path(getattr(module, "__file__", None) or "")
        for other_directory in other_directories:
            if module_path == other_directory / f"{top_level_name}.py" or module_path.is_relative_to(
                other_directory / top_level_name
            ):
                _shadowed_modules[other_directory][module_name] = sys.modules.pop(module_name)
    sys.modules.update(_shadowed_modules[directory])
    _shadowed_modules[directory] = {}


def refresh_modules() -> None:
    """Install the finder that tracks user modules, and unload the outdated ones (see `_find_outdated_paths`).

    Nothing is unloaded while a `FileAccessLog` is active, as during an import or a trial, so that a comparison keeps
    the code with which it started.
    """
    if _UserModuleFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _UserModuleFinder)
    if file_access.is_recording():
        return
    if outdated_paths := _find_outdated_paths():
        _unload_modules(outdated_paths)
        importlib.invalidate_caches()


def unload_directory(root_directory: Path) -> None:
    """Unload the modules under `root_directory`, and remove it and its subdirectories from `sys.path`."""
    root_prefix = str(root_directory)
    _unload_modules([path for path in _tracked_modules if path.startswith(root_prefix)])
    for module_name, module in list(sys.modules.items()):
        module_attributes = getattr(module, "__dict__", {})
        module_file = str(module_attributes.get("__file__") or "")
        if module_file.startswith(root_prefix) or root_prefix in repr(module_attributes.get("__path__", "")):
            file_access.clear_module_files(module_file)
            del sys.modules[module_name]
    sys.path[:] = [path_entry for path_entry in sys.path if not path_entry.startswith(root_prefix)]
    for directory in list(_shadowed_modules):
        if directory.is_relative_to(root_directory):
            del _shadowed_modules[directory]


def get_defining_namespace(definition: Any) -> dict[str, Any]:
    """Return the globals of `definition` if it is a module, or else those of the module that defines it.

    If the module of a class is no longer loaded, the result contains only `__name__`.
    """
    if isinstance(definition, ModuleType):
        return vars(definition)
    if isinstance(definition, FunctionType):
        return definition.__globals__
    module = sys.modules.get(definition.__module__)
    return vars(module) if module else {"__name__": definition.__module__}


def list_application_modules(source_paths: Iterable[Path]) -> list[ModuleType]:
    """Return the loaded modules whose files are in `source_paths`, and that the application imported itself."""
    sorted_paths = sorted(map(str, source_paths))
    if not sorted_paths:
        return []
    modules_by_path = {getattr(module, "__dict__", {}).get("__file__"): module for module in list(sys.modules.values())}
    modules = (modules_by_path[path] for path in sorted_paths if path in modules_by_path)
    return list(filter(_is_application_module, modules))


def parse_source(path: Path) -> list[ast.AST]:
    """Return all syntax nodes of the Python file at `path`, or an empty list if it is unreadable or invalid."""
    try:
        return list(ast.walk(ast.parse(path.read_bytes())))
    except SyntaxError, ValueError, OSError:
        return []


def iter_imported_names(nodes: list[ast.AST], package: str | None = None) -> Iterator[str]:
    """Yield the candidate module names in the import statements among `nodes`.

    `from a import b` gives both `a` and `a.b`, since `b` may be a module. Relative imports are resolved against
    `package`, and skipped if that fails.
    """
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
                yield alias.name.partition(".")[0]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module_name = resolve_name("." * node.level + (node.module or ""), package)
                yield module_name
                yield from (f"{module_name}.{alias.name}" for alias in node.names)


def _track_imports(source_path: str, module: ModuleType) -> None:
    """Record the user modules that `module` imports as dependencies of its file, `source_path`.

    An imported module that is not tracked yet becomes tracked, and its own imports are recorded recursively.
    """
    with file_access.suspend_recording():
        syntax_nodes = parse_source(Path(source_path))
    # The result of `importlib.import_module` appears only in the globals.
    bound_names = [value.__name__ for value in list(vars(module).values()) if type(value) is ModuleType]
    bound_names = [name for name in bound_names if not name.startswith(f"{module.__name__}.")]
    for imported_name in (*iter_imported_names(syntax_nodes, module.__package__), *bound_names):
        imported_module = sys.modules.get(imported_name)
        imported_path = file_access.get_module_key(getattr(imported_module, "__dict__", {}))
        if (
            imported_module is None
            or imported_name == "__main__"
            or not imported_path
            or not imported_path.endswith(".py")
        ):
            continue
        if imported_path not in _tracked_modules:
            _tracked_modules[imported_path] = imported_module
            file_access.add_module_file(imported_path, imported_path)
            _track_imports(imported_path, imported_module)
        file_access.add_module_file(source_path, imported_path)


def _is_application_module(module: ModuleType) -> bool:
    """Return whether the application imported `module` itself, and so may have assigned to its attributes."""
    main_globals = list(vars(sys.modules["__main__"]).values())
    is_loaded_by_hwctl = isinstance(vars(module).get("__loader__"), TrackingLoader)
    return not is_loaded_by_hwctl or any(value is module for value in main_globals)


def _has_changed_file(source_path: str) -> bool:
    """Return whether a file that the tracked module at `source_path` has read has changed.

    For a module that the application imported, only source files count, so that it keeps its assigned attributes.
    """
    includes_data_files = not _is_application_module(_tracked_modules[source_path])
    return any(
        not file_access.has_version(path, version)
        for path, version in file_access.get_module_files(source_path).items()
        if includes_data_files or path.endswith(".py")
    )


def _find_outdated_paths() -> set[str]:
    """Return the source paths of the reloadable modules with a changed file, and of their importers and submodules."""
    new_paths = set(filter(_has_changed_file, list(_tracked_modules)))
    if not new_paths:
        return set()
    reloadable_paths = set(_list_reloadable_paths())
    outdated_paths: set[str] = set()
    while new_paths := (new_paths & reloadable_paths) - outdated_paths:
        outdated_paths |= new_paths
        submodule_prefixes = tuple(f"{_tracked_modules[path].__name__}." for path in new_paths)
        new_paths = {
            path
            for path, module in _tracked_modules.items()
            if module.__name__.startswith(submodule_prefixes) or new_paths & file_access.get_module_files(path).keys()
        }
    return outdated_paths


def _list_reloadable_paths() -> list[str]:
    """Return the source paths of the tracked modules, except those in packages with native extensions."""
    native_package_names = {
        module_name.partition(".")[0]
        for module_name, module in list(sys.modules.items())
        if isinstance(getattr(module, "__dict__", {}).get("__loader__"), ExtensionFileLoader)
    }
    return [
        source_path
        for source_path, module in _tracked_modules.items()
        if module.__name__.partition(".")[0] not in native_package_names
    ]


def _unload_modules(source_paths: Iterable[str]) -> None:
    for source_path in source_paths:
        module = _tracked_modules.pop(source_path)
        file_access.clear_module_files(source_path)
        for modules_by_name in (sys.modules, *_shadowed_modules.values()):
            if modules_by_name.get(module.__name__) is module:
                del modules_by_name[module.__name__]
            # `from package import module` would find the old module in a package that stays loaded.
            package_name, _, attribute_name = module.__name__.rpartition(".")
            package_attributes = getattr(modules_by_name.get(package_name), "__dict__", {})
            if package_attributes.get(attribute_name) is module:
                del package_attributes[attribute_name]
