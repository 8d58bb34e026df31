from pathlib import Path

import pytest

from hwctl.core.support import jsonl

LONG_TEXT = "x" * 200_000


@pytest.mark.parametrize("values", [[], ["a"], ["a", LONG_TEXT]], ids=["empty", "short", "long"])
@pytest.mark.parametrize("incomplete_line", ["", '"b', f'"{LONG_TEXT}'], ids=["none", "short", "long"])
def test_incomplete_line_is_ignored_by_readers_and_removed_by_append(values, incomplete_line):
    path = Path("log.jsonl")
    content = "".join(f'"{value}"\n' for value in values) + incomplete_line
    path.write_text(content)
    assert list(jsonl.read_lines(path, str)) == values
    assert jsonl.read_last_line(path, str) == (values[-1] if values else None)
    assert jsonl.count_lines(path) == len(values)
    assert path.read_text() == content
    jsonl.append_line(path, "new")
    assert list(jsonl.read_lines(path, str)) == [*values, "new"]


def test_read_lines_waits_for_rest_of_line():
    path = Path("log.jsonl")
    path.touch()
    chunks = ["1\n2", "3", "4\n5\n6"]

    def write_next_chunk():
        with path.open("a") as file:
            file.write(chunks.pop(0))
        return not chunks

    assert list(jsonl.read_lines(path, int, is_writer_finished=write_next_chunk)) == [1, 234, 5]
