"""Tests that a comparison runs the current code, and reuses a stored result only while its inputs are unchanged."""

import functools
import importlib
import json
import py_compile
import shutil
import sys
import threading
from pathlib import Path

import pytest

import hwctl
from hwctl.core.support.imports import import_object
from hwctl.domains.edge import Plan
from hwctl.execution.sweep import local_executor
from hwctl.execution.sweep.trial import Trial
from hwctl.execution.sweep.value_digest import ValueHasher
from tests.support.user_project import write_project

AGENT_TEMPLATE = """
import functools
from pathlib import Path

import hwctl
from hwctl.domains.edge import Plan

HERE = Path(__file__).parent
PATH = HERE.parent / ".".join(["share", "v1", "txt"])
{definition}

class Custom(hwctl.Learner):
    def act(self, observation):
        return Plan(dict(a=dict(b=get_share())))

    def save(self, path):
        path.write_text("0")

    def load(self, path):
        pass
"""
READERS = {
    "each step": "def get_share(): return float(PATH.read_text())",
    "on import": "SHARE = float(PATH.read_text())\ndef get_share(): return SHARE",
    "cached": "@functools.cache\ndef get_share(): return float(PATH.read_text())",
}
OPTIONAL_FILE_READER_SOURCE = "def get_share(): return float(PATH.read_text()) if PATH.exists() else 0.0"
DIRECTORY_LISTING_READER_SOURCE = "def get_share(): return len(list(HERE.glob('*.flag'))) / 2"
DATA_PATH = Path("share.v1.txt")


@pytest.fixture(autouse=True)
def _write_project():
    write_project(Path("project"))


def write_agent(definition):
    Path("project/custom.py").write_text(AGENT_TEMPLATE.format(definition=definition))


def compare_and_get_forwarding_flags(**options):
    """Run or resume a comparison in the directory `out/`, and return whether each of its runs forwarded tasks."""
    options = {"agents": ["custom.py:Custom"], "seeds": 4, "steps": 2} | options
    hwctl.compare("project/rig.toml", out="out", resume=Path("out/trials.jsonl").exists(), **options)
    header, *rows = (line.split(",") for line in Path("out/runs.csv").read_text().splitlines())
    return [int(row[header.index("forwarded")]) > 0 for row in rows]


def count_stored_trials():
    return len(Path("out/trials.jsonl").read_text().splitlines())


@pytest.fixture(
    params=["sequential", pytest.param("pool", marks=pytest.mark.full), pytest.param("dask", marks=pytest.mark.full)]
)
def executor_options(request, monkeypatch):
    if request.param == "dask":
        return {"dask": request.getfixturevalue("dask_client")}
    if request.param == "pool":
        monkeypatch.setattr(local_executor, "_PARALLEL_THRESHOLD_S", 0)
    return {}


@pytest.fixture(scope="module")
def dask_client():
    from distributed import Client

    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        yield client


@pytest.mark.parametrize("reader", READERS)
def test_resume_reruns_after_data_file_changes(reader, executor_options):
    write_agent(READERS[reader].replace("PATH", f"Path({str(DATA_PATH.absolute())!r})" if executor_options else "PATH"))
    DATA_PATH.write_text("0.0")
    assert compare_and_get_forwarding_flags(**executor_options) == [False] * 4
    assert compare_and_get_forwarding_flags(**executor_options) == [False] * 4
    assert count_stored_trials() == 4
    DATA_PATH.write_text("0.9")
    assert compare_and_get_forwarding_flags(**executor_options) == [True] * 4
    DATA_PATH.write_text("0.0")
    assert compare_and_get_forwarding_flags(**executor_options) == [False] * 4
    assert count_stored_trials() == 8


@pytest.mark.parametrize(
    ("reader", "path"),
    [(OPTIONAL_FILE_READER_SOURCE, DATA_PATH), (DIRECTORY_LISTING_READER_SOURCE, Path("project/a.flag"))],
)
def test_resume_reruns_after_file_is_created(reader, path):
    write_agent(reader)
    assert compare_and_get_forwarding_flags() == [False] * 4
    path.write_text("0.9")
    assert compare_and_get_forwarding_flags() == [True] * 4


def test_resume_reuses_results_of_agent_that_appends_to_log():
    write_agent("def get_share():\n    with (HERE / 'log.txt').open('a') as log: log.write('x')\n    return 0.0")
    compare_and_get_forwarding_flags()
    compare_and_get_forwarding_flags()
    assert count_stored_trials() == 4


def test_resume_reuses_results_of_agent_that_opens_log_on_import():
    write_agent(
        "import logging\nHANDLER = logging.FileHandler(HERE / 'agent.log')\n"
        "def get_share():\n    HANDLER.emit(logging.makeLogRecord({}))\n    return 0.0"
    )
    compare_and_get_forwarding_flags()
    compare_and_get_forwarding_flags()
    assert count_stored_trials() == 4
    import_object("custom.py:HANDLER", Path("project")).close()


SPEC_LOADER_SOURCE = """
import importlib.util
spec = importlib.util.spec_from_file_location("share", HERE / "library" / ("share" + ".py"))
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
def get_share(): return module.SHARE
"""
RESOURCE_READER_SOURCE = """
import pkgutil
def get_share(): return float(pkgutil.get_data("library", "share" + ".py").removeprefix(b"SHARE = "))
"""
OPTIONAL_IMPORT_SOURCE = """
import sys
sys.path.append(str(HERE / "library"))
try: from optional_share import SHARE
except ImportError: SHARE = 0.0
def get_share(): return SHARE
"""


@pytest.mark.parametrize(
    ("reader", "file_name"),
    [
        pytest.param(SPEC_LOADER_SOURCE, "share.py", id="spec"),
        pytest.param(RESOURCE_READER_SOURCE, "share.py", id="resource"),
        pytest.param(OPTIONAL_IMPORT_SOURCE, "optional_share.py", id="optional import"),
    ],
)
def test_resume_reruns_after_file_of_import_system_changes(reader, file_name):
    write_agent(reader)
    Path("project/library").mkdir()
    Path("project/library/__init__.py").touch()
    Path("project/library/share.py").write_text("SHARE = 0.0")
    py_compile.compile("project/library/share.py")
    for _ in range(2):
        assert compare_and_get_forwarding_flags() == [False] * 4
    assert count_stored_trials() == 4
    Path("project/library", file_name).write_text("SHARE = 0.95")
    assert compare_and_get_forwarding_flags() == [True] * 4


@pytest.fixture
def settings_module(monkeypatch):
    """Write an agent whose forwarding fraction depends on `settings.SHARE`. Import and yield the module `settings`."""
    write_agent("import settings\ndef get_share(): return settings.SHARE * float(settings.read(HERE / 'scale.txt'))")
    Path("project/scale.txt").write_text("1")
    Path("project/settings.py").write_text("SHARE = 0.0\ndef read(path): return path.read_text()")
    monkeypatch.syspath_prepend(Path("project").absolute())
    yield importlib.import_module("settings")
    sys.modules.pop("settings", None)


@pytest.mark.parametrize("edited_file", ["custom.py", "scale.txt"])
def test_assigned_attribute_is_kept_after_another_file_changes(edited_file, settings_module):
    settings_module.SHARE = 0.9
    assert compare_and_get_forwarding_flags() == [True] * 4
    edited_path = Path("project", edited_file)
    edited_path.write_text(edited_path.read_text() + "\n")
    assert compare_and_get_forwarding_flags() == [True] * 4


def test_assigned_attribute_applies_to_every_trial(settings_module, executor_options):
    settings_module.SHARE = 0.9
    assert compare_and_get_forwarding_flags(**executor_options) == [True] * 4


@pytest.mark.full
def test_unmodified_application_module_runs_on_dask_worker(settings_module, dask_client, monkeypatch):
    monkeypatch.setattr(Trial, "run", lambda trial: pytest.fail("the trial ran in the caller"))
    assert compare_and_get_forwarding_flags(dask=dask_client) == [False] * 4


def test_edited_package_keeps_access_to_its_submodule():
    write_agent("import shares.scale\ndef get_share(): return shares.SHARE * shares.scale.SCALE")
    Path("project/shares").mkdir()
    Path("project/shares/scale.py").write_text("SCALE = 1")
    for share in (0.0, 0.9):
        Path("project/shares/__init__.py").write_text(f"SHARE = {share}")
        assert compare_and_get_forwarding_flags() == [share > 0] * 4


def test_resume_in_copied_project_reads_copied_data(monkeypatch):
    write_agent(READERS["each step"])
    DATA_PATH.write_text("0.0")
    compare_and_get_forwarding_flags()
    for directory_name in ("project", "out"):
        shutil.copytree(directory_name, Path("copy", directory_name))
    monkeypatch.chdir("copy")
    DATA_PATH.write_text("0.9")
    assert compare_and_get_forwarding_flags() == [True] * 4


@pytest.mark.parametrize("edited_file", ["custom.py", "sibling.py"])
def test_edited_source_is_imported_again(edited_file, executor_options):
    write_agent("from sibling import SHARE\ndef get_share(): return SHARE + 0.0")
    Path("project/sibling.py").write_text("SHARE = 0.0")
    assert compare_and_get_forwarding_flags(**executor_options) == [False] * 4
    edited_path = Path("project", edited_file)
    edited_path.write_text(edited_path.read_text().replace("0.0", "0.9"))
    assert compare_and_get_forwarding_flags(**executor_options) == [True] * 4


def test_class_from_edited_module_keeps_its_loaded_code(executor_options, monkeypatch):
    write_agent("def get_share(): return 0.0")
    monkeypatch.syspath_prepend(Path("project").absolute())
    old_class = importlib.import_module("custom").Custom
    write_agent("def get_share(): return 0.95")
    assert compare_and_get_forwarding_flags(agents=[old_class], **executor_options) == [False] * 4
    del sys.modules["custom"]
    assert (
        compare_and_get_forwarding_flags(agents=[importlib.import_module("custom").Custom], **executor_options)
        == [True] * 4
    )
    del sys.modules["custom"]


@pytest.mark.full
def test_class_from_script_runs_on_dask_worker(dask_client, monkeypatch):
    namespace = {"__name__": "__main__", "__file__": str(Path("project/custom.py").absolute())}
    exec(AGENT_TEMPLATE.format(definition="def get_share(): return 0.9"), namespace)
    monkeypatch.setattr(Trial, "run", lambda trial: pytest.fail("the trial ran in the caller"))
    assert compare_and_get_forwarding_flags(agents=[namespace["Custom"]], dask=dask_client) == [True] * 4


def test_retraining_repeats_only_after_data_file_changes():
    write_agent(READERS["cached"])
    for share_text, expected_checkpoint_count in (("0.0", 1), ("0.0", 1), ("0.9", 2)):
        DATA_PATH.write_text(share_text)
        compare_and_get_forwarding_flags(train_seeds=1, train_steps=2)
        assert len(list(Path("out/checkpoints").glob("*.safetensors"))) == expected_checkpoint_count


@pytest.mark.full
@pytest.mark.parametrize("reader", [*READERS.values(), OPTIONAL_FILE_READER_SOURCE])
def test_dask_names_file_that_worker_lacks(reader, dask_client):
    write_agent(reader)
    DATA_PATH.write_text("0.9")
    with pytest.raises(hwctl.BackendError, match=f"{DATA_PATH.absolute()}, but the Dask worker lacks it"):
        compare_and_get_forwarding_flags(dask=dask_client)


class Share:
    def __init__(self, value=0.0, lock=None):
        self.value = value
        self.lock = lock


class ConfigurableAgent(hwctl.Agent):
    class Options(hwctl.Options, frozen=True):
        share: object = None

    def act(self, observation):
        share = self.options.share
        return Plan({"a": {"b": share() if callable(share) and not isinstance(share, type) else share.value}})


def wrap_partial(share):
    return functools.update_wrapper(functools.partial(abs, share), abs)


def wrap_closure(share):
    return functools.wraps(abs)(lambda: abs(share))


def test_equal_compiled_functions_have_equal_digests():
    from numba import njit

    digests = [ValueHasher().compute_digest(njit(function)) for function in (lambda: 1, lambda: 1, lambda: 2)]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("values", "is_reused"),
    [
        ([Share(0.0), Share(0.9)], True),
        ([type("Share", (), {"value": 0.0}), type("Share", (), {"value": 0.9})], True),
        ([lambda: 0.0, lambda: 0.9], True),
        ([wrap_partial(0.0), wrap_partial(0.9)], True),
        ([wrap_closure(0.0), wrap_closure(0.9)], True),
        ([Share(0.0, threading.Lock()), Share(0.9, threading.Lock())], False),
    ],
)
def test_sweep_distinguishes_objects(values, is_reused):
    for _ in range(2):
        assert compare_and_get_forwarding_flags(agents=[ConfigurableAgent], seeds=1, sweep={"agent.share": values}) == [
            False,
            True,
        ]
    assert count_stored_trials() == (2 if is_reused else 4)
    first_point, second_point = json.loads(Path("out/comparison.json").read_text())["points"]
    assert first_point["set"] != second_point["set"]


@pytest.mark.parametrize("invalid_seed", [2**63, 1.5, "1"])
def test_compare_rejects_any_invalid_seed_before_first_run(invalid_seed):
    with pytest.raises(hwctl.InputError, match="the seed is"):
        compare_and_get_forwarding_flags(seeds=[0, invalid_seed])
    assert not Path("out").exists()
