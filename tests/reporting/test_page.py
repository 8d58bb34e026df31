import json
import shutil
from pathlib import Path

import pytest

import hwctl
from tests.support.edge_rigs import make_cluster, make_edge_rig
from tests.support.mesh_rigs import make_static_mesh
from tests.support.usb_rigs import make_endpoint, make_usb_rig

MARKUP_NAMES = ("<script>x</script>", "_$\\frac$ 北京 &amp;")
DOMAIN_PLOT_TITLES = ("The cluster", "The mesh", "Tasks on qubits", "Frames by endpoint")


def record_runs_with_markup_names():
    """Record and return one run per domain. The node and endpoint names contain HTML and TeX markup."""
    cluster = make_cluster(dict(zip(MARKUP_NAMES, [(10, 12), (20, 1)], strict=True)), [(*MARKUP_NAMES, 0.01)])
    endpoint_tables = [
        make_endpoint(name, 0x81 + index, rate_bytes_per_s=1e5) for index, name in enumerate(MARKUP_NAMES)
    ]
    rigs = [
        make_edge_rig(cluster),
        make_static_mesh(dict(zip(MARKUP_NAMES, [(0, 0), (9, 9)], strict=True))),
        hwctl.load_rig("quantum-paper", {"system.nodes": [{"id": name} for name in MARKUP_NAMES]}),
        make_usb_rig(*endpoint_tables),
    ]
    return [hwctl.run(rig, steps=30, out=rig.domain.name) for rig in rigs]


def test_report_plots_all_domains_and_escapes_names():
    html = hwctl.report(*record_runs_with_markup_names(), out="page.html").read_text()
    for title in (*DOMAIN_PLOT_TITLES, "Pareto front", "Learning curve"):
        assert title in html
    assert "<script" not in html
    assert html.count("&lt;script&gt;x") >= 4


def test_report_of_seeded_runs_matches_comparison_interval():
    agent_names = ["rule", "local"]
    runs = [
        hwctl.run("edge", agent=agent_name, seed=seed, steps=3, out=f"{agent_name}{seed}")
        for agent_name in agent_names
        for seed in range(3)
    ]
    comparison = hwctl.compare("edge", agents=agent_names, seeds=3, steps=3)
    comparison_html = hwctl.report(comparison, out="comparison.html").read_text()
    [row_html] = [line for line in comparison_html.splitlines() if "<td>rule<" in line]
    assert row_html.replace("rule", "rule, sim") in hwctl.report(*runs, out="runs.html").read_text()


def test_report_handles_quantum_runs_with_zero_or_one_task():
    hwctl.run("quantum", duration=0.01, out="empty")
    single_task_run = hwctl.run("quantum", steps=1, agent="fifo", out="one")
    html = hwctl.report("empty", single_task_run, out="page.html").read_text()
    assert "on time</text>" in html
    assert "still running" not in html


def test_report_accepts_empty_run_and_rejects_bad_paths():
    hwctl.run("usb", steps=1, out="run")
    metadata = json.loads(Path("run/run.json").read_text()) | {"status": "running", "steps": 0, "metrics": {}}
    Path("run/run.json").write_text(json.dumps(metadata))
    Path("run/steps.jsonl").write_text("")
    assert "The run has no steps" in hwctl.report("run", out="page.html").read_text()
    with pytest.raises(hwctl.InputError, match="--force"):
        hwctl.report("run", out="page.html")
    with pytest.raises(hwctl.InputError, match="holds no run"):
        hwctl.report("nowhere", out="new.html")


@pytest.mark.full
def test_report_renders_in_browser_without_external_requests():
    from playwright.sync_api import sync_playwright

    sweep_comparison = hwctl.compare("edge", seeds=2, steps=3, sweep={"workload.pattern": ["steady", "bursts"]})
    report_url = hwctl.report(*record_runs_with_markup_names(), sweep_comparison, out="page.html").resolve().as_uri()
    requested_urls = []
    console_messages = []
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page()
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(report_url)
        for title in DOMAIN_PLOT_TITLES:
            figure_locator = page.locator("figure", has=page.get_by_role("heading", name=title))
            assert figure_locator.locator("svg").bounding_box()["height"] > 300
            for name in MARKUP_NAMES:
                assert name in figure_locator.text_content()
        for viewport_width in (1280, 400):
            page.set_viewport_size({"width": viewport_width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width
    assert [url for url in requested_urls if not url.startswith("data:")] == [report_url]
    assert console_messages == []
