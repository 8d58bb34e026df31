"""Assembly of the report's sections into an HTML page."""

from collections import Counter, defaultdict
from importlib.metadata import version

import jinja2

from hwctl.core.results.comparisons import Comparison
from hwctl.core.results.downsampling import DownsampledRun
from hwctl.reporting.sections import build_comparison_section, build_overview_section, build_run_section

MAX_PLOTTED_RUNS = 12
"""The maximum number of runs with charts. In a long report, only the first run of each configuration has them."""
_MAX_SHORT_REPORT_RESULTS = 3
"""The number of results up to which every run has charts."""


def render_page(results: list[DownsampledRun | Comparison]) -> str:
    """Return an HTML page with one section for each run or comparison.

    The page begins with an overview section for each domain that has at least two runs with steps.
    """
    runs_by_domain: dict[str, list[DownsampledRun]] = defaultdict(list)
    run_counts = Counter[str]()  # by configuration, which is the resolved rig including its agent
    sections = []
    for result in results:
        if isinstance(result, Comparison):
            sections.append(build_comparison_section(result))
            continue
        configuration_key = repr(result.metadata.rig)
        run_counts[configuration_key] += 1
        is_representative = run_counts[configuration_key] == 1 and len(run_counts) <= MAX_PLOTTED_RUNS
        include_charts = is_representative or len(results) <= _MAX_SHORT_REPORT_RESULTS
        sections.append(build_run_section(result, include_charts))
        domain_runs = runs_by_domain[result.run.domain]  # even an empty run determines the order of the domains
        if result.aggregated_steps:
            domain_runs.append(result)
    overview_sections = [build_overview_section(runs) for runs in runs_by_domain.values() if len(runs) > 1]
    template_environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
    )
    return template_environment.get_template("page.html").render(
        sections=overview_sections + sections, version=version("hwctl")
    )
