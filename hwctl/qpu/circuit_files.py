"""A reader for circuits in OpenQASM 2, OpenQASM 3 and QPY files."""

import io
import re
from contextlib import redirect_stderr
from pathlib import Path

from qiskit import QuantumCircuit, qasm2, qasm3, qpy

from hwctl.core.errors import FileError, InputError
from hwctl.core.support.files import check_file_size, read_text
from hwctl.qpu.errors import CircuitError, wrap_qiskit_errors

MAX_DECLARED_BITS = 100_000
CIRCUIT_SUFFIXES = (".qasm", ".qasm2", ".qasm3", ".qpy")
_QPY_MAGIC = b"QISKIT"
_NO_CIRCUIT_MESSAGE = "contains no circuit"
_COMMENT_PATTERN = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_DECLARATION_PATTERN = re.compile(r"\b(?:[qc]reg\s+\w+|qubit|bit)\s*\[\s*(\d[\d_]*)\s*\]|\$(\d+)")
"""Matches a register declaration (group 1 is its size) or a physical qubit such as `$3` (group 2 is its index)."""


def read_circuits(path: Path) -> list[QuantumCircuit]:
    """Read the circuits in a file, detecting its format from its content.

    Args:
        path: An OpenQASM 2, OpenQASM 3 or QPY file.

    Returns:
        At least one circuit. Only a QPY file can contain several.

    Raises:
        CircuitError: If the file is unreadable, invalid or too large, or contains no circuit.
    """
    try:
        with path.open("rb") as file:
            if file.read(len(_QPY_MAGIC)) == _QPY_MAGIC:
                check_file_size(path)
                file.seek(0)
                return _load_qpy(file)
        qasm_source = read_text(path)
    except OSError as error:
        raise CircuitError(error.strerror) from None
    except FileError as error:
        raise CircuitError(error.reason) from None
    except InputError as error:
        raise CircuitError(str(error)) from None
    uncommented_source = _COMMENT_PATTERN.sub(" ", qasm_source)
    if not uncommented_source.strip():
        raise CircuitError(_NO_CIRCUIT_MESSAGE)
    if _count_declared_bits(uncommented_source) > MAX_DECLARED_BITS:
        raise CircuitError(f"declares more than the limit of {MAX_DECLARED_BITS:,} bits and qubits")
    return [_parse_qasm3(qasm_source) if _is_qasm3(uncommented_source) else _parse_qasm2(qasm_source, path.parent)]


def _load_qpy(file: io.BufferedReader) -> list[QuantumCircuit]:
    with wrap_qiskit_errors("not valid QPY"):
        circuits = [program for program in qpy.load(file) if isinstance(program, QuantumCircuit)]
    if not circuits:
        raise CircuitError(_NO_CIRCUIT_MESSAGE)
    return circuits


def _count_declared_bits(uncommented_source: str) -> float:
    # Sizes are parsed with float(), because int() rejects strings of thousands of digits.
    return sum(
        float(register_size.replace("_", "")) if register_size else 1.0
        for register_size, _ in _DECLARATION_PATTERN.findall(uncommented_source)
    )


def _is_qasm3(uncommented_source: str) -> bool:
    version_match = re.search(r"\bOPENQASM\s+(\d)", uncommented_source)
    if version_match:
        return version_match[1] == "3"
    return re.search(r"\bqubit\b|stdgates", uncommented_source) is not None


def _parse_qasm3(qasm_source: str) -> QuantumCircuit:
    # The parser prints the offending token to stderr and omits it from the exception.
    with wrap_qiskit_errors("not OpenQASM 3 that Qiskit can read"), redirect_stderr(io.StringIO()) as stderr:
        try:
            return qasm3.loads(qasm_source)
        except Exception as error:
            raise ValueError(_format_syntax_error(error) or stderr.getvalue() or str(error)) from error


def _parse_qasm2(qasm_source: str, include_directory: Path) -> QuantumCircuit:
    with wrap_qiskit_errors("not valid OpenQASM 2"):
        try:
            # Qiskit's exporter writes gates that the standard qelib1.inc lacks.
            legacy_instructions = qasm2.LEGACY_CUSTOM_INSTRUCTIONS
            return qasm2.loads(qasm_source, include_path=(include_directory,), custom_instructions=legacy_instructions)
        except qasm2.QASM2ParseError as error:
            raise ValueError(re.sub(r"^<input>:(\d+),\d+", r"line \1", error.message)) from error


def _format_syntax_error(error: BaseException) -> str:
    """Return a message that names the line and the unexpected token of an OpenQASM 3 syntax error.

    The token is taken from `error` or its `__cause__` chain. The message is empty if none of them has a token.
    """
    token = next((argument.offendingToken for argument in error.args if hasattr(argument, "offendingToken")), None)
    if token is None and error.__cause__:
        return _format_syntax_error(error.__cause__)
    return f"line {token.line}: unexpected token {token.text!r}" if token else ""
