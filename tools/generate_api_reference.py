"""Generate docs/api from the docstrings: `.venv/bin/python -m tools.generate_api_reference`."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import griffe
import griffe2md

ROOT = Path(__file__).parents[1]
OUTPUT_DIRECTORY = ROOT / "docs" / "api"


class Page(NamedTuple):
    """One Markdown page of the API reference, with the import paths of the objects that it documents."""

    title: str
    summary: str
    paths: list[str]
    """The import paths of the page's objects. A package's path stands for all the names that the package exports."""


PAGES = {
    "hwctl.md": Page(
        "The `hwctl` package", "The commands as functions, the client, the base classes and the errors.", ["hwctl"]
    ),
    "results.md": Page(
        "Results",
        "The objects that hwctl's functions return. Programs use their attributes, and need not import them.",
        [
            "hwctl.core.results.reader.Run",
            "hwctl.core.loop.StepRecord",
            "hwctl.core.backend.Step",
            "hwctl.core.backend.Event",
            "hwctl.core.config.rig.Rig",
            "hwctl.core.results.comparisons.Comparison",
            "hwctl.core.results.comparisons.SweepPoint",
            "hwctl.core.results.confidence_intervals.ConfidenceInterval",
            "hwctl.core.results.action_diff.ReplayResult",
            "hwctl.core.results.action_diff.Disagreement",
            "hwctl.execution.calibration.CalibrationResult",
            "hwctl.execution.calibration.RigChange",
            "hwctl.execution.trainer.TrainingResult",
            "hwctl.core.agent.Evaluation",
            "hwctl.api.catalogue.Catalogue",
            "hwctl.api.catalogue.CatalogueEntry",
            "hwctl.core.diagnostics.Diagnostic",
            "hwctl.domains.tasks.deployment.NodeStatus",
            "hwctl.domains.edge.queueing.plan_report.PlanReport",
            "hwctl.domains.edge.queueing.plan_report.NodeReport",
            "hwctl.domains.edge.queueing.plan_report.Flow",
            "hwctl.domains.edge.queueing.plan_report.ShedLoad",
            "hwctl.execution.batch.batch_runner.BatchResult",
            "hwctl.execution.batch.store.CircuitResult",
            "hwctl.backends.usb.hardware.discovery.DeviceInfo",
            "hwctl.backends.usb.hardware.discovery.EndpointDescriptor",
        ],
    ),
    "domains.md": Page(
        "Domains",
        "The systems, observations, actions and workloads of the four domains.",
        [
            "hwctl.domains.edge",
            "hwctl.domains.mesh",
            "hwctl.domains.tasks.workloads.Task",
            "hwctl.domains.tasks.workloads.Tasks",
            "hwctl.domains.quantum",
            "hwctl.domains.quantum.types.NodeView",
            "hwctl.domains.quantum.types.TaskView",
            "hwctl.domains.quantum.types.EndedTask",
            "hwctl.domains.usb",
        ],
    ),
    "extending.md": Page(
        "Backends and domains",
        "The classes that a new backend, device model or domain builds on.",
        [
            "hwctl.domains.tasks.backend.TaskBackend",
            "hwctl.domains.edge.backend.EdgeCluster",
            "hwctl.backends.edge.sim.SimCluster",
            "hwctl.domains.mesh.backend.Mesh",
            "hwctl.domains.usb.backend.UsbHost",
            "hwctl.domains.usb.port.Port",
            "hwctl.backends.usb.model.DeviceModel",
            "hwctl.core.backend.RunContext",
            "hwctl.core.capabilities.EnvironmentChecker",
            "hwctl.core.capabilities.RigGenerator",
            "hwctl.domains.tasks.deployment.Deployer",
            "hwctl.domains.tasks.deployment.NodeMonitor",
            "hwctl.core.domain.Domain",
            "hwctl.core.domain.Scenario",
            "hwctl.core.metrics.Tally",
            "hwctl.core.options.convert",
        ],
    ),
    "learning.md": Page(
        "Learning",
        "Training problems, the reinforcement learning algorithms, and the variational circuit layer.",
        [
            "hwctl.core.training.problem.Problem",
            "hwctl.core.training.problem.Choices",
            "hwctl.core.budget.Budget",
            "hwctl.core.training.checkpoints.Checkpoint",
            "hwctl.domains.quantum.problem.Scheduling",
            "hwctl.agents.quantum.learned.TrainedScheduler",
            "hwctl.agents.learn.networks.Scorer",
            "hwctl.agents.learn.networks.NetworkOutput",
            "hwctl.agents.learn.ppo.ppo",
            "hwctl.agents.learn.settings.Ppo",
            "hwctl.agents.learn.dqn.dqn",
            "hwctl.agents.learn.settings.Dqn",
            "hwctl.agents.learn.a2c.a2c",
            "hwctl.agents.learn.settings.A2c",
            "hwctl.agents.learn.a3c.a3c",
            "hwctl.agents.learn.settings.A3c",
            "hwctl.agents.vqc",
        ],
    ),
    "testing.md": Page(
        "Testing", "The objects behind the pytest fixtures, and the conformance suite.", ["hwctl.testing"]
    ),
}
OPTIONAL_HOOKS = ("_inject_fault", "_check_fault", "_stop", "_install")
"""Methods that subclasses may override, although they have a leading underscore and are not abstract."""

_RENDER_OPTIONS: griffe2md.ConfigDict = {
    "show_root_heading": True,
    "show_signature_annotations": True,
    "line_length": 120,
    "members": False,
    "inherited_members": False,
    "summary": False,
}


@cache
def load_package() -> griffe.Module:
    """Parse the source of hwctl, without importing it."""
    # griffe does not know that the fields of a msgspec struct are constructor parameters.
    parser_options = {"warn_unknown_params": False, "warn_missing_types": False}
    return griffe.load(
        "hwctl",
        search_paths=[ROOT],
        docstring_parser="google",
        docstring_options=parser_options,
        allow_inspection=False,
    )


def iter_exports(page: Page) -> Iterator[tuple[str, griffe.Object]]:
    """Yield the import path and the definition of each object on `page`."""
    package = load_package()
    for import_path in page.paths:
        target = package.modules_collection[import_path]
        if not target.is_module:
            yield import_path, target
            continue
        for member_name, member in sorted(target.members.items()):
            if member.is_alias and member.target_path.startswith("hwctl."):
                yield f"{import_path}.{member_name}", member.final_target


def iter_members(cls: griffe.Class) -> Iterator[griffe.Object]:
    """Yield the members of `cls` that the API reference documents.

    These are the public attributes and methods, the abstract methods, and the methods in `OPTIONAL_HOOKS`. An inherited
    member is skipped if the reference also lists its base class. An override is skipped if it has no docstring.
    """
    listed_paths = {definition.path for page in PAGES.values() for _, definition in iter_exports(page)}
    for member_name, member in cls.all_members.items():
        definition = member.final_target if member.is_alias else member
        if member.inherited and definition.parent.path in listed_paths:
            continue
        is_override = any(member_name in base_class.members for base_class in definition.parent.mro())
        if is_override and not definition.has_docstring:
            continue
        if not member_name.startswith("_") or member_name in OPTIONAL_HOOKS or "abstractmethod" in definition.labels:
            yield definition


def _render_definition(import_path: str, definition: griffe.Object, heading_level: int) -> str:
    is_struct = definition.is_class and "__init__" not in definition.all_members  # Its attributes are its parameters.
    rendered_markdown = griffe2md.render_object_docs(
        definition, _RENDER_OPTIONS | {"show_docstring_parameters": not is_struct}
    )
    body = rendered_markdown.strip().partition("\n")[2]  # The heading would have the internal path.
    body = re.sub(r"\[([^\[\]]+)\]\(#[\w.]+\)", r"\1", body)  # Cross-references need a site generator.
    body = re.sub(r" \(<code>.*?</code>\)(?= \N{EN DASH})", "", body)  # The signature has the parameter types.
    return f"{'#' * heading_level} `{import_path}`\n\n{body.strip()}"


def _render_attribute(attribute: griffe.Attribute) -> str:
    declaration = attribute.name
    if attribute.annotation:
        declaration += f": {attribute.annotation}"
    has_default = attribute.value is not None and "class-attribute" in attribute.labels
    if has_default:
        declaration += f" = {attribute.value}"
    if not attribute.docstring:
        return f"- `{declaration}`"
    return f"- `{declaration}` \N{EN DASH} {' '.join(attribute.docstring.value.split())}"


def _iter_blocks(import_path: str, definition: griffe.Object) -> Iterator[str]:
    yield _render_definition(import_path, definition, heading_level=2)
    if not definition.is_class:
        return
    members = list(iter_members(definition))
    attributes = [member for member in members if member.is_attribute]
    if attributes:
        yield "**Attributes:**"
        yield "\n".join(_render_attribute(attribute) for attribute in attributes)
    for member in members:
        if member.is_function:
            yield _render_definition(f"{import_path.rpartition('.')[2]}.{member.name}", member, heading_level=3)


def render_page(page: Page) -> str:
    """Return `page` as Markdown: its title, its summary and the documentation of each of its objects."""
    markdown_blocks = [
        "<!-- Generated from the docstrings by tools/generate_api_reference.py. -->",
        f"# {page.title}",
        page.summary,
    ]
    for import_path, definition in iter_exports(page):
        markdown_blocks.extend(_iter_blocks(import_path, definition))
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(markdown_blocks)) + "\n"


def render_index() -> str:
    """Return the Markdown of the table of contents."""
    rows = [f"| [{page.title}]({file_name}) | {page.summary} |\n" for file_name, page in PAGES.items()]
    return "# API reference\n\n| Page | Content |\n|---|---|\n" + "".join(rows)


def render_reference() -> dict[str, str]:
    """Return the content of each file in docs/api, by file name."""
    return {"README.md": render_index()} | {file_name: render_page(page) for file_name, page in PAGES.items()}


def main() -> None:
    """Generate the API reference from hwctl's docstrings, and write it to docs/api."""
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for file_name, content in render_reference().items():
        (OUTPUT_DIRECTORY / file_name).write_text(content, encoding="utf-8")


if __name__ == "__main__":
    main()
