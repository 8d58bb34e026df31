from pathlib import Path

import pytest

import hwctl

MINIMAL_RIG = 'domain = "edge"\n[system]\nnodes = 3\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL_RIG + "period = 1", 'rig.toml: unknown key "system.period"; did you mean "period_s"'),
        (MINIMAL_RIG + 'period_s = "soon"', 'system.period_s is "soon"; expected seconds'),
        (MINIMAL_RIG + "max_wait_s = inf", "system.max_wait_s is Infinity"),
        (MINIMAL_RIG + "[sistem]", 'did you mean "system"'),
        (MINIMAL_RIG + "[backend.zqm]", 'unknown key "backend.zqm"'),
        (MINIMAL_RIG + "[backend.zmq]\nadresses = {}", 'unknown key "backend.zmq.adresses"; did you mean "addresses"'),
        (MINIMAL_RIG + "[agent]\ncation = 1", 'unknown key "agent.cation"; did you mean "caution"'),
        (MINIMAL_RIG + '[workload]\npattern = "wave"', 'workload.pattern is "wave"; expected "bursts" or'),
        (MINIMAL_RIG + "[run]\nsteps = 1\nduration_s = 1", "not both"),
        ('domain = "egde"', 'did you mean "edge"'),
        ("[system]", "domain is missing"),
        ("format = 2\n" + MINIMAL_RIG, "has format 2"),
        ("domain = edge", "not valid TOML.*line 1"),
        ("a = " + "[" * 5000, "nested|not valid TOML"),
    ],
)
def test_load_rig_error_names_invalid_key(text, message):
    Path("rig.toml").write_text(text)
    with pytest.raises(hwctl.InputError, match=message):
        hwctl.load_rig("rig.toml")


def test_paths_resolve_against_rig_and_overrides_against_current_directory():
    Path("far").mkdir()
    Path("far/rig.toml").write_text('domain = "edge"\n[system]\nnodes = "nodes.csv"')
    for csv_path, node_id in (("far/nodes.csv", "far"), ("nodes.csv", "near")):
        Path(csv_path).write_text(f"id,service_rate,arrival_rate\n{node_id},2,1")
    assert hwctl.load_rig("far/rig.toml").system.ids == ["far"]
    assert hwctl.load_rig("far/rig.toml", {"system.nodes": "nodes.csv"}).system.ids == ["near"]


def test_steps_override_replaces_rig_duration():
    assert hwctl.load_rig("edge", {"run.steps": 4}).horizon == hwctl.Horizon(steps=4)
