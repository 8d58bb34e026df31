"""The demo, which compares each domain's default agent with its baselines."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from hwctl.api.compare import compare
from hwctl.api.report import write_report
from hwctl.api.run import run
from hwctl.core import registry
from hwctl.core.domain import Domain
from hwctl.core.errors import InputError
from hwctl.core.results.comparisons import Comparison
from hwctl.core.results.reader import Run
from hwctl.core.support.files import PathLike
from hwctl.core.support.locks import lock_output_file


class DemoJob(NamedTuple):
    """One agent comparison that `hwctl demo` will either run or skip."""

    title: str
    run_comparison: Callable[..., Comparison]
    """`compare` with this job's arguments bound. It accepts further keyword arguments, such as `progress`."""
    skip_reason: str | None = None
    """The error message from loading the live backend, such as a missing package, or None if the job can run."""


def demo(live_s: float = 3.0, *, out: PathLike | None = None, force: bool = False) -> list[Comparison]:
    """Compare each domain's default agent with its baselines, on the simulator and on a live backend.

    The live comparison is skipped if the domain's backends need hardware, or a package that is not installed.

    Args:
        live_s: The duration of each live run in seconds, unless the domain sets its own. 0 skips the live comparisons.
        out: The path of the HTML report to write. By default, no report is written.
        force: Whether to overwrite `out` if it exists.

    Returns:
        The comparisons, ordered by domain, with the simulated one before the live one.

    Raises:
        InputError: `live_s` is negative, `out` cannot be a file or is in use, or `out` exists and `force` is false.
        BackendError: A live backend failed.
    """
    with nullcontext() if out is None else lock_output_file(Path(out), force):
        comparisons = [job.run_comparison() for job in iter_demo_jobs(live_s) if job.skip_reason is None]
        if out is not None:
            write_demo_report(comparisons, Path(out))
    return comparisons


def iter_demo_jobs(live_s: float) -> Iterator[DemoJob]:
    """Yield each domain's simulated comparison, followed by its live comparison if it has a live backend.

    A domain without a built-in rig named `DOMAIN.toml` is skipped. `live_s` is the duration of each live run in
    seconds, unless the domain's `live_demo_arguments` override it. If it is 0, no live comparisons are yielded.
    """
    for domain in map(registry.load_domain, registry.list_names("domain")):
        rig_path = _get_demo_rig_path(domain)
        if not rig_path.is_file():
            continue
        yield DemoJob(f"{domain.name}, simulated", partial(compare, rig_path, duration=domain.demo_duration_s))
        if domain.live_backend and live_s:
            skip_reason = None
            try:
                registry.load_plugin("backend", domain.live_backend, domain.name)
            except InputError as error:
                skip_reason = str(error)
            compare_live = partial(compare, rig_path, backend=domain.live_backend, seeds=1, duration=live_s)
            yield DemoJob(f"{domain.name}, live", partial(compare_live, **domain.live_demo_arguments), skip_reason)


def write_demo_report(comparisons: list[Comparison], output_path: Path) -> None:
    """Write an HTML report of `comparisons` to `output_path`. The caller must hold the lock on that path.

    Plots need a recorded run, so this function also simulates one run per domain and adds it to the report.
    """
    report_sources: list[Run | Comparison] = []
    with TemporaryDirectory(prefix="hwctl-") as temporary_directory:
        for domain_name in dict.fromkeys(comparison.domain for comparison in comparisons):
            domain = registry.load_domain(domain_name)
            run_directory = Path(temporary_directory, domain_name)
            report_sources.append(run(_get_demo_rig_path(domain), duration=domain.demo_duration_s, out=run_directory))
            report_sources += [comparison for comparison in comparisons if comparison.domain == domain_name]
        write_report(report_sources, output_path)


def _get_demo_rig_path(domain: Domain) -> Path:
    return domain.rigs / f"{domain.name}.toml"
