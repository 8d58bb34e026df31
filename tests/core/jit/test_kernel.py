import ast
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from numba.core.dispatcher import Dispatcher

import hwctl
from hwctl.core.jit import cache
from hwctl.core.jit.kernel import kernel

PACKAGE_DIRECTORY = Path(hwctl.__file__).parent
PROBE_SOURCE = """
from hwctl.core.jit.kernel import kernel
from hwctl.domains.mesh.constants import VALUE

@kernel
def get_value():
    return VALUE
"""


def run_python(code, **environment):
    return subprocess.check_output([sys.executable, "-B", "-c", code], env=os.environ | environment, text=True)


def test_kernel_recompiles_after_constant_in_other_file_changes(tmp_path):
    shutil.copytree(PACKAGE_DIRECTORY, "hwctl", ignore=shutil.ignore_patterns("__pycache__", "checkpoints"))
    Path("hwctl/core/probe.py").write_text(PROBE_SOURCE)
    for constant_value in (1, 2):
        Path("hwctl/domains/mesh/constants.py").write_text(f"VALUE = {constant_value}")
        python_source = "from hwctl.core.probe import get_value; print(get_value())"
        assert int(run_python(python_source, NUMBA_CACHE_DIR=str(tmp_path / "cache"))) == constant_value
    assert len(list(Path("cache").rglob("probe.get_value*.nbi"))) == 2


def list_compiled_sources():
    numba_import_pattern = re.compile(r"^(from|import) (numba|hwctl\.core\.jit\.kernel)\b", re.MULTILINE)
    return [
        path
        for path in PACKAGE_DIRECTORY.rglob("*.py", recurse_symlinks=True)
        if numba_import_pattern.search(path.read_text())
    ]


def list_imported_sources(path):
    """Return the source paths of the hwctl modules on which the file `path` depends.

    A `from hwctl... import` statement counts only if a top-level assignment or a decorated top-level definition uses
    one of the imported names.
    """
    statements = ast.parse(path.read_text()).body
    using_statements = [
        node for node in statements if isinstance(node, ast.Assign) or getattr(node, "decorator_list", None)
    ]
    used_names = {
        node.id for statement in using_statements for node in ast.walk(statement) if isinstance(node, ast.Name)
    }
    return [
        Path(find_spec(node.module).origin)
        for node in statements
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hwctl.")
        if used_names & {alias.asname or alias.name for alias in node.names}
    ]


def test_cache_key_covers_every_compiled_module_and_its_imports():
    hashed_paths = {path.resolve() for path in cache.list_kernel_sources()}
    compiled_paths = list_compiled_sources()
    assert len(compiled_paths) > 30
    for path in compiled_paths:
        assert {source_path.resolve() for source_path in [path, *list_imported_sources(path)]} - hashed_paths == set()


def test_every_kernel_uses_keyed_cache_directory():
    module_names = [
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts) for path in list_compiled_sources()
    ]
    module_attributes = [
        attribute for module_name in module_names for attribute in vars(import_module(module_name)).values()
    ]
    dispatchers = [attribute for attribute in module_attributes if isinstance(attribute, Dispatcher)]
    assert len(dispatchers) > 100
    assert {Path(dispatcher.stats.cache_path).parent for dispatcher in dispatchers} == {cache.get_cache_directory()}


def increment_value(value):
    return value + 1


def count_cache_hits():
    """Wrap `increment_value` in a new kernel and call it. Return 1 if its code came from the disk cache, or else 0."""
    dispatcher = kernel(increment_value)
    assert dispatcher(1) == 2
    return dispatcher.stats.cache_hits.total()


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Redirect the kernel cache to `tmp_path`, compile `increment_value`, and return the directory of its files."""
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path / "cache")
    assert count_cache_hits() == 0
    [kernel_cache_directory] = (tmp_path / "cache").iterdir()
    return kernel_cache_directory


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_cache_file_is_recompiled_and_replaced(cache_directory, pattern, kept_fraction):
    [path] = cache_directory.glob(pattern)
    os.truncate(path, int(kept_fraction * path.stat().st_size))
    assert count_cache_hits() == 0
    assert count_cache_hits() == 1


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_kernel_runs_if_cache_file_cannot_be_read_or_replaced(cache_directory, pattern):
    [path] = cache_directory.glob(pattern)
    path.unlink()
    path.mkdir()  # unlike permissions, this also stops root
    assert count_cache_hits() == 0


def test_unwritable_subdirectory_does_not_fall_back_to_unkeyed_cache(cache_directory):
    shutil.rmtree(cache_directory)
    cache_directory.touch()
    assert count_cache_hits() == 0
    assert count_cache_hits() == 0


def test_kernel_runs_with_unwritable_cache():
    Path("file").touch()
    python_source = (
        "from hwctl.domains.edge.queueing import model; print(model.compute_sojourn_time(2.0, 4.0, 1.0, 1.0)[0])"
    )
    assert float(run_python(python_source, XDG_CACHE_HOME="file/cache", NUMBA_CACHE_DIR="")) == 0.5
