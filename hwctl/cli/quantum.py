"""The `hwctl quantum` command group."""

import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import hwctl
from hwctl.cli.arguments import AgentOption, ForceOption, JsonOption, OutputDirectoryOption, SetOption, parse_overrides
from hwctl.core.errors import InputError

if TYPE_CHECKING:
    from hwctl.execution.batch.batch_runner import BatchResult
    from hwctl.execution.batch.store import CircuitResult

app = typer.Typer(help="Tools for quantum devices.", no_args_is_help=True, rich_markup_mode=None)
MAX_ROWS = 200


@app.command("run")
def run_circuits(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="OpenQASM 2, OpenQASM 3 or QPY files, or directories of them."),
    ] = None,
    fleet: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,NAME", help="The devices, such as fake_manila or ibm_fez; by default, five snapshots."
        ),
    ] = None,
    agent: AgentOption = None,
    shots: Annotated[int | None, typer.Option(metavar="N", help="The shots per circuit; by default, 1024.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The seed of simulated shots; by default, 0.")] = None,
    deadline: Annotated[
        str | None, typer.Option(metavar="T", help="Do not start a circuit that would finish after this time.")
    ] = None,
    max_qpu_s: Annotated[
        float | None, typer.Option(metavar="S", help="The maximum seconds to spend on real devices; by default, 60.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Submit the jobs without waiting for them.")] = False,
    resume: Annotated[Path | None, typer.Option(metavar="RUN", help="Resume the batch in this directory.")] = None,
    assignments: SetOption = None,
    out: OutputDirectoryOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run each circuit on the best available device and qubits."""
    from hwctl.cli import display, formatters

    new_batch_options: dict[str, Any] = {
        "shots": shots,
        "seed": seed,
        "deadline": deadline,
        "out": out,
        "force": force or None,
    }
    new_batch_options = {option_name: value for option_name, value in new_batch_options.items() if value is not None}
    if resume and (files or new_batch_options):
        conflicting_option_name = next(iter(new_batch_options), "files")
        raise InputError(
            f"a batch stores its circuits and settings, so --resume does not accept {conflicting_option_name}"
        )
    if not resume and not files:
        raise InputError("specify one or more circuit files, or a batch to continue with --resume")
    with display.show_progress("Running circuits") as report_progress:
        common_options: dict[str, Any] = {
            "fleet": fleet,
            "agent": agent,
            "max_qpu_s": max_qpu_s,
            "detach": detach,
            "set": parse_overrides(assignments),
            "on_event": formatters.create_event_printer(),
            "progress": report_progress,
        }
        if resume:
            batch_result = hwctl.resume_circuits(resume, **common_options)
        else:
            new_batch_options.setdefault("out", True)
            batch_result = hwctl.run_circuits(files or [], **new_batch_options, **common_options)
    if as_json:
        display.print_json(batch_result)
    else:
        _print_batch(batch_result)
    if any(result.error for result in batch_result.results):
        raise typer.Exit(1)


def _print_batch(batch_result: BatchResult) -> None:
    """Print a table of the first MAX_ROWS circuits in `batch_result`, followed by the errors of all circuits.

    Up to three lines follow:

    - The time spent on real devices, if it is not zero.
    - The path of `results.jsonl`, if a circuit has completed.
    - The command that resumes the batch, if a circuit is pending.
    """
    from hwctl.cli.display import print_line, print_table
    from hwctl.core.support.formatting import format_metric

    labelled_results = list(zip(_build_circuit_labels(batch_result.results), batch_result.results, strict=True))
    rows = [
        (
            label,
            result.node or "",
            " ".join(map(str, result.qubits)),
            _format_top_outcome(result),
            format_metric("fidelity", result.predicted_fidelity),
            format_metric("fidelity", result.measured_fidelity),
        )
        for label, result in labelled_results[:MAX_ROWS]
    ]
    status_counts = Counter(result.status for result in batch_result.results)
    title = ", ".join(f"{circuit_count:,} {status}" for status, circuit_count in sorted(status_counts.items()))
    if len(batch_result.results) > MAX_ROWS:
        title += f" (the first {MAX_ROWS} are shown)"
    headings = ("circuit", "device", "qubits", "outcome", "predicted\nfidelity", "measured\nfidelity")
    print_table(title, headings, rows, text_column_count=4)
    for label, result in labelled_results:
        if result.error:
            print_line(f"{label}: {result.error}", "yellow")
    if batch_result.qpu_s:
        print_line(f"Used about {batch_result.qpu_s:.1f} s of device time.")
    if status_counts["completed"]:
        print_line(f"The counts are in {batch_result.run_dir}/results.jsonl")
    if status_counts["pending"]:
        print_line(
            f"To collect the pending results: hwctl quantum run --resume {shlex.quote(str(batch_result.run_dir))}"
        )


def _build_circuit_labels(results: list[CircuitResult]) -> list[str]:
    """Return a table label for each of `results`.

    - The label is the name of the circuit's file, or "circuit" if there is no file.
    - If the files are in several directories, each label is the file's path instead.
    - If several results have the same file, the circuit's name is appended in parentheses.
    """
    circuit_counts_by_file = Counter(result.file for result in results)
    directories = {Path(file_path or "").parent for file_path in circuit_counts_by_file}
    labels = []
    for result in results:
        circuit_path = Path(result.file or "circuit")
        label = circuit_path.name if len(directories) == 1 else str(circuit_path)
        if circuit_counts_by_file[result.file] > 1:
            label += f" ({result.name})"
        labels.append(label)
    return labels


def _format_top_outcome(result: CircuitResult) -> str:
    """Return the most frequent bitstring and its frequency, such as "01 (48%)".

    Return the result's status instead if it has no counts, or has a list of counts for several parameter sets.
    """
    if not isinstance(result.counts, dict):
        return result.status
    [(bitstring, shot_count)] = Counter(result.counts).most_common(1)
    return f"{bitstring} ({shot_count / sum(result.counts.values()):.0%})"
