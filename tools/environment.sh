# Sourced by the other scripts. Defines $root, $venv and `prepare`.
root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
venv=$root/.venv
min_python_version=$(<"$root/.python-version")

# Succeeds if the interpreter $1 is at least the version in .python-version.
is_supported_python() {
  "$1" -c "import sys; sys.exit(sys.version_info < (${min_python_version/./, }))" 2>/dev/null
}

# Exits with an error about the Python version, followed by the hint $1.
fail_unsupported_python() {
  echo "hwctl needs Python $min_python_version or later; $1." >&2
  exit 1
}

create_venv() {
  local python=${PYTHON:-python$min_python_version}
  [ -n "${PYTHON:-}" ] || is_supported_python "$python" || python=python3
  is_supported_python "$python" || fail_unsupported_python "set PYTHON to such an interpreter"
  "$python" -m venv "$venv" >&2
}

# Usage: prepare [EXTRA]. Creates .venv and installs hwctl[EXTRA], unless the requirements are unchanged since the last time.
prepare() {
  local extra=${1:-} expected_stamp
  local stamp_file=$venv/installed${extra:+-$extra}
  expected_stamp="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
  [ "$(cat "$stamp_file" 2>/dev/null)" = "$expected_stamp" ] && return
  echo "Installing hwctl${extra:+[$extra]} into $venv ..." >&2
  [ -x "$venv/bin/pip" ] || create_venv
  is_supported_python "$venv/bin/python" || fail_unsupported_python "remove $venv, which uses an older version"
  "$venv/bin/python" -m pip install -c "$root/constraints.txt" -e "$root${extra:+[$extra]}" >"$venv/install.log" 2>&1 ||
    { tail -n 30 "$venv/install.log" >&2; exit 1; }
  # pip skips this for an editable install. Where Python cannot write bytecode, every start would otherwise recompile.
  "$venv/bin/python" -m compileall -q "$root/hwctl" "$root/hwctl/agents" "$root/hwctl/backends" >&2 || true
  echo "$expected_stamp" | tee "$venv/installed" >"$stamp_file"
}
