"""Tests of the parsers for command-line values."""

from hwctl.cli.arguments import parse_sweeps


def test_parse_sweeps_accepts_toml_values_and_unquoted_strings():
    assignments = ["a=1,2.5", "b = steady, drift", "c=[1,2],[3,4]", 'd="x,y"']
    assert parse_sweeps(assignments) == {"a": [1, 2.5], "b": ["steady", "drift"], "c": [[1, 2], [3, 4]], "d": ["x,y"]}
