"""HTML reports of runs and comparisons."""

import os
from collections.abc import Sequence
from pathlib import Path

from hwctl.core.errors import InputError
from hwctl.core.results.comparisons import COMPARISON_FILE, Comparison, load_comparison
from hwctl.core.results.downsampling import DownsampledRun, downsample_run
from hwctl.core.results.reader import Run, RunLike, open_run
from hwctl.core.support import files
from hwctl.core.support.files import PathLike
from hwctl.core.support.locks import lock_output_file
from hwctl.execution.sweep.result_store import TRIALS_FILE

MAX_SOURCES = 1000


def report(*sources: RunLike | Comparison, out: PathLike, force: bool = False) -> Path:
    """Write a self-contained HTML report of runs and comparisons.

    Args:
        *sources: From 1 to 1,000 sources. Each is a recorded `Run`, a `Comparison`, or the path of the directory of
            either. A run may be unfinished.
        out: The path of the HTML file to write.
        force: Whether to overwrite `out` if it exists.

    Returns:
        The path of the written file.

    Raises:
        InputError: The number of sources is out of range, a source is unrecorded, corrupt or an unfinished comparison,
            `out` cannot be a file or is in use, or `out` exists and `force` is false.
    """
    output_path = Path(out)
    with lock_output_file(output_path, force):
        write_report(sources, output_path)
    return output_path


def write_report(sources: Sequence[RunLike | Comparison], output_path: Path) -> None:
    """Write the report of `sources` to `output_path`, which the caller has locked."""
    if not 1 <= len(sources) <= MAX_SOURCES:
        raise InputError(f"a report takes from 1 to {MAX_SOURCES:,} runs and comparisons")
    loaded_sources = [_load_source(source) for source in sources]

    # matplotlib is slow to import, so it is imported only after the input has been validated.
    from hwctl.reporting.page import render_page

    files.write_atomic(output_path, render_page(loaded_sources).encode(errors="replace"))


def _load_source(source: RunLike | Comparison) -> DownsampledRun | Comparison:
    if isinstance(source, Comparison):
        return source
    if isinstance(source, str | os.PathLike):
        if Path(source, COMPARISON_FILE).is_file():
            return load_comparison(Path(source))
        if Path(source, TRIALS_FILE).is_file():
            raise InputError(f"{Path(source)} contains an unfinished comparison; repeat its command with --resume")
    elif not isinstance(source, Run):
        raise InputError(
            f"report() got a {type(source).__name__}; pass each run, comparison or directory as a separate argument"
        )
    return downsample_run(open_run(source))
