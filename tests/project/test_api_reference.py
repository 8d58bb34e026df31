"""Tests that the API reference is up to date and complete, and that the code named in architecture.md exists."""

import re

import griffe
import pytest

from tools import generate_api_reference as reference

Section = griffe.DocstringSectionKind


def iter_public_definitions():
    for page in reference.PAGES.values():
        for _, definition in reference.iter_exports(page):
            yield definition
            if definition.is_class:
                yield from reference.iter_members(definition)


def find_docstring_errors(definition):
    if not definition.has_docstring:
        return ["no docstring"]
    function = definition.members.get("__init__") if definition.is_class else definition
    if function is None or not function.is_function or "dataclass" in definition.labels:
        return []
    docstring_sections = {section.kind: section.value for section in definition.docstring.parsed}
    documented_names = {parameter.name.lstrip("*") for parameter in docstring_sections.get(Section.parameters, ())}
    parameter_names = {parameter.name for parameter in function.parameters} - {"self", "cls"}
    error_messages = [f"Args lacks {name}" for name in sorted(parameter_names - documented_names)]
    if str(function.returns) != "None" and not docstring_sections.keys() & {Section.returns, Section.yields}:
        error_messages.append("no Returns or Yields")
    return error_messages


def test_reference_matches_docstrings():
    committed_pages = {path.name: path.read_text(encoding="utf-8") for path in reference.OUTPUT_DIRECTORY.iterdir()}
    assert committed_pages == reference.render_reference(), "run `python -m tools.generate_api_reference`"


def test_public_definitions_have_complete_docstrings():
    errors_by_path = {definition.path: find_docstring_errors(definition) for definition in iter_public_definitions()}
    assert "hwctl.core.backend.Backend._advance" in errors_by_path
    assert {path: error_messages for path, error_messages in errors_by_path.items() if error_messages} == {}


@pytest.mark.parametrize(
    ("heading", "base_directory"),
    [("one task", "backends/net"), ("one circuit", "."), ("one USB transfer", "hwctl/domains/usb")],
)
def test_architecture_steps_name_existing_code(heading, base_directory):
    page_text = (reference.ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    section_text = page_text.partition(f"## The path of {heading}")[2].partition("\n## ")[0]
    code_references = re.findall(r"^\| \d \| `([\w.]+)` in `([\w./]+)`", section_text, re.MULTILINE)
    assert len(code_references) >= 7
    for qualified_name, relative_path in code_references:
        source_text = (reference.ROOT / base_directory / relative_path).read_text(encoding="utf-8")
        for name in qualified_name.split("."):
            assert re.search(rf"\b(def|class) {name}\b", source_text), f"{relative_path} does not define {name}"
