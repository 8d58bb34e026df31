"""Tests that run the examples in the documentation and check its links.

The code blocks of a page run in order, in one directory. A block with `title="FILE"` is written to that file.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.fake_ssh_hosts import create_fake_ssh_hosts
from tests.support.processes import find_free_addresses, start_process

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW_PAGES = (
    "README.md",
    "architecture.md",
    "daemons.md",
    "deploy.md",
    "edge.md",
    "hardware.md",
    "comparing.md",
    "testing.md",
    "mesh.md",
    "quantum.md",
    "scheduling.md",
    "training.md",
    "vqc.md",
)
EXCLUSIVE_PAGES = ("deploy.md", "testing.md")
CODE_BLOCK_PATTERN = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)


class CodeBlock(NamedTuple):
    language: str
    title: str
    code: str


def find_examples(page):
    """Return the example code blocks in the Markdown file `page`.

    A block is an example if its language is `sh` or `python`, or if it has a `title`. Blocks that contain `./tools/`
    are excluded, because test_packaging.py covers them.
    """
    code_blocks = map(CodeBlock._make, CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8")))
    runnable_blocks = [block for block in code_blocks if block.language in ("sh", "python") or block.title]
    return [block for block in runnable_blocks if "./tools/" not in block.code]


def get_marks(page):
    marks = []
    if page.name in SLOW_PAGES:
        marks.append(pytest.mark.full)
    if page.name in EXCLUSIVE_PAGES:
        marks.append(pytest.mark.exclusive)
    return marks


def run_examples(page):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("deploy", "runs"))
    rig_path = Path("examples/edge/rig.toml")
    addresses = find_free_addresses(2)
    rig_path.write_text(re.sub(r"127\.0\.0\.1:\d+", lambda _: addresses.pop(), rig_path.read_text()))
    python_program = ""
    for language, file_name, code in find_examples(page):
        if file_name:
            Path(file_name).write_text(code, encoding="utf-8")
            continue
        if language == "python":
            python_program += code  # A later block may use the variables of an earlier one.
            command = (sys.executable, "-c", python_program)
        else:
            command = ("bash", "-e", "-c", code)
        with start_process(*command, stdin=subprocess.DEVNULL, start_new_session=True) as process:
            try:
                assert process.wait(200) == 0, code
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=get_marks(page)) for page in PAGES if find_examples(page)],
    ids=lambda page: page.name,
)
def test_page_examples_run(page, monkeypatch):
    with create_fake_ssh_hosts(monkeypatch) if page.name == "deploy.md" else nullcontext():
        run_examples(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_exist(page):
    link_targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link_target for link_target in link_targets if not (page.parent / link_target).exists()] == []
