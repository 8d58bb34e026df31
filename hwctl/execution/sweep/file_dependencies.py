"""Discovery, before a trial runs, of the user's files that it names: source code, checkpoints and data files."""

import ast
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from hwctl.core.config.file_references import map_file_references
from hwctl.core.support.file_access import get_file_version, get_module_key
from hwctl.core.support.user_modules import get_defining_namespace, iter_imported_names, parse_source

_EXCLUDED_LITERAL_SUFFIXES = ("", ".py", ".key")
"""A string literal with one of these suffixes is an ordinary word, a module or a secret key, not a data file."""


class FileDependencies:
    """The files that a trial names, as absolute paths. Dask workers receive copies of them."""

    def __init__(self) -> None:
        self.source_files: set[Path] = set()
        self.option_files: set[Path] = set()
        """The checkpoints, and the files that options refer to."""
        self.literal_files: set[Path] = set()
        """The files that string literals in `source_files` name, which may be inputs or outputs."""
        self.import_roots: set[Path] = set()
        """The `sys.path` directories from which the modules in `source_files` are imported."""
        self.module_keys: set[str] = set()
        """The `get_module_key` of each user module, including any without a file."""
        self._visited_packages: set[Path] = set()

    @property
    def files(self) -> set[Path]:
        """The union of `source_files`, `option_files` and `literal_files`."""
        return self.source_files | self.option_files | self.literal_files

    def add_definition(self, definition: Any) -> None:
        """Add the source files of `definition`, a class, function or module, and the files that they depend on.

        Nothing is added for hwctl, the standard library or an installed package. For a user module without a file, only
        `module_keys` is updated.
        """
        namespace = get_defining_namespace(definition)
        module_key = get_module_key(namespace)
        if module_key is None:
            return
        self.module_keys.add(module_key)
        if not namespace.get("__file__") or not Path(module_key).is_file():  # For example, in a notebook.
            return
        source_path = Path(module_key).resolve()
        module_name = namespace["__name__"]
        import_root = source_path.parents[module_name.count(".") + (source_path.name == "__init__.py")]
        if module_name.partition(".")[0] == source_path.relative_to(import_root).parts[0].removesuffix(".py"):
            self.import_roots.add(import_root)
            self._add_top_level_package(module_name, import_root)
        self._add_source_file(source_path, import_root)

    def add_option_file(self, path: Path, base_directory: Path) -> None:
        """Add `path`, relative to `base_directory`, to `option_files` if it is a file.

        A `.py` file is also added to `source_files`, together with its dependencies.
        """
        if not (base_directory / path).is_file():
            return
        absolute_path = _normalise_path(path, base_directory)
        self.option_files.add(absolute_path)
        if path.suffix == ".py":
            source_path = absolute_path.resolve()
            self._add_source_file(source_path, source_path.parent)

    def add_referenced_files(self, options: Any, base_directory: Path) -> None:
        """Add the files that the nested value `options` refers to, relative to `base_directory`."""

        def add_file(path: Path) -> Path:
            self.add_option_file(path, base_directory)
            return path

        map_file_references(options, "", lambda path: True, add_file)

    def _add_top_level_package(self, module_name: str, import_root: Path) -> None:
        """Add every source file of the top-level package of `module_name` under `import_root`, unless it is hwctl."""
        top_level_name = module_name.partition(".")[0]
        if top_level_name == "hwctl" or import_root / top_level_name in self._visited_packages:
            return
        self._visited_packages.add(import_root / top_level_name)
        for source_path in (import_root / f"{top_level_name}.py", *(import_root / top_level_name).rglob("*.py")):
            self._add_source_file(source_path, import_root)

    def _add_source_file(self, source_path: Path, import_root: Path) -> None:
        """Add `source_path` to `source_files`, together with its dependencies, unless it is missing or already added.

        The dependencies are the packages that the file imports from `import_root`, and the data files that its string
        literals name.
        """
        if source_path in self.source_files or not source_path.is_file():
            return
        self.source_files.add(source_path)
        self.module_keys.add(str(source_path))
        top_level_names, literal_paths = _scan_source(source_path, get_file_version(str(source_path)))
        for top_level_name in top_level_names:
            self._add_top_level_package(top_level_name, import_root)
        for literal_path in literal_paths:
            if (source_path.parent / literal_path).is_file():
                self.literal_files.add(_normalise_path(literal_path, source_path.parent))


@lru_cache(maxsize=1024)
def _scan_source(source_path: Path, file_version: str) -> tuple[set[str], list[Path]]:
    """Return the top-level module names that `source_path` imports, and the string literals that may be data paths.

    `file_version` only serves as part of the `lru_cache` key, so that an edited file is scanned again.
    """
    syntax_nodes = parse_source(source_path)
    top_level_names = {module_name.partition(".")[0] for module_name in iter_imported_names(syntax_nodes)}
    string_literals = {
        node.value for node in syntax_nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    literal_paths = [
        literal_path
        for literal_path in map(Path, string_literals)
        if not literal_path.is_absolute() and literal_path.suffix not in _EXCLUDED_LITERAL_SUFFIXES
    ]
    return top_level_names, literal_paths


def _normalise_path(path: Path, base_directory: Path) -> Path:
    """Return `path` joined to the resolved `base_directory`, with `..` components removed.

    Symbolic links in `path` are not followed, so that a worker finds the file under the same name.
    """
    return Path(os.path.normpath(base_directory.resolve() / path))
