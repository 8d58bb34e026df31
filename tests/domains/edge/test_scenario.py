from pathlib import Path

import networkx as nx
import pytest

import hwctl
from hwctl.domains.tasks.workloads import Task, Tasks

NODES_CSV = "id,service_rate,arrival_rate\nnorth,10,9\nsouth,10,1\n"
LINKS_CSV = "a,b,delay_s\nnorth,south,0.01\n"
COMPOSED_ID = "Malm\N{LATIN SMALL LETTER O WITH DIAERESIS}"
DECOMPOSED_ID = "Malmo\N{COMBINING DIAERESIS}"
SITES_CSV = "SITE_ID,LATITUDE,LONGITUDE\n1,-37.81,144.96\n2,-37.82,144.96\n3,-37.84,144.96\n"


def plan_from_csv(nodes_csv, links_csv=None, **options):
    Path("nodes.csv").write_text(nodes_csv)
    Path("links.csv").write_text(links_csv or "")
    return hwctl.plan_edge("nodes.csv", "links.csv" if links_csv else None, **options)


@pytest.mark.parametrize(
    ("nodes_csv", "links_csv", "message"),
    [
        (NODES_CSV + "north,5,1", LINKS_CSV, 'nodes.csv row 4: duplicate id "north", first given at nodes.csv row 2'),
        (NODES_CSV + "east,-5,1", LINKS_CSV, 'nodes.csv row 4: service_rate is "-5"'),
        (NODES_CSV + "east,5,", LINKS_CSV, "nodes.csv row 4: arrival_rate is missing"),
        (NODES_CSV, LINKS_CSV + "north,suoth,1", 'links.csv row 3: unknown node "suoth"; did you mean "south"'),
        (NODES_CSV, LINKS_CSV + "north,north,1", "row 3: the link joins .* to itself"),
        (NODES_CSV, LINKS_CSV + "south,north,1", "row 3: the same link has another delay_s"),
        (NODES_CSV, None, "row 2: no latitude and longitude"),
        (SITES_CSV, None, "gives no service_rate.*--draw-rates"),
        ("id,service_rate,arrival_rate\n", LINKS_CSV, "has 0 nodes"),
    ],
)
def test_invalid_table_error_names_row(nodes_csv, links_csv, message):
    with pytest.raises(hwctl.InputError, match=message):
        plan_from_csv(nodes_csv, links_csv)


def test_header_units_are_validated_and_total_row_is_ignored():
    header = "Node,Service rate (tasks/s),Arrival rate [1/s],Altitude\n"
    spreadsheet_csv = header + "north,10,9,3\nsouth,10,1,3\nTotal,20,10,\n"
    assert plan_from_csv(spreadsheet_csv, LINKS_CSV).nodes == plan_from_csv(NODES_CSV, LINKS_CSV).nodes
    with pytest.raises(hwctl.InputError, match="holding tasks per second"):
        plan_from_csv(spreadsheet_csv.replace("tasks/s", "tasks/min"), LINKS_CSV, draw_rates=True)


@pytest.mark.parametrize(
    ("heading", "field_name"),
    [("vCPUs", "workers"), ("Capacity", "service_rate"), ("RPS", "arrival_rate"), ("Lat (deg)", "latitude")],
)
def test_column_of_known_quantity_is_not_replaced_by_default(heading, field_name):
    with pytest.raises(hwctl.InputError, match=f'row 1: unknown column .*; expected "{field_name}"'):
        plan_from_csv(f"id,{heading}\nnorth,4\nsouth,2\n", LINKS_CSV, draw_rates=True)


@pytest.mark.parametrize(("defined_id", "reference"), [(COMPOSED_ID, DECOMPOSED_ID), (DECOMPOSED_ID, COMPOSED_ID)])
def test_ids_match_under_unicode_normalisation(defined_id, reference):
    overrides = {
        "system.nodes": [{"id": node_id, "service_rate": 9, "arrival_rate": 1} for node_id in (defined_id, "b")],
        "system.links": [{"a": reference, "b": "b", "delay_s": 0.1}],
        "workload.pattern": "trace",
        "workload.trace": [{"time_s": 1, "node": reference, "arrival_rate": 2}],
        "faults": [{"node": reference, "at_s": 5}],
    }
    rig = hwctl.load_rig("edge", overrides)
    assert rig.system.ids == [COMPOSED_ID, "b"]
    assert rig.system.links[0].a == COMPOSED_ID
    assert rig.workload.trace[0].node == COMPOSED_ID
    assert rig.faults[0].node == COMPOSED_ID
    tasks = Tasks([Task(reference)])
    tasks.ids = rig.system.ids
    tasks.reset(seed=0)
    assert tasks.take(until_s=1)["node"].tolist() == [0]


def test_equivalent_ids_are_duplicates():
    with pytest.raises(hwctl.InputError, match="duplicate id"):
        hwctl.load_rig("edge", {"system.nodes": [{"id": COMPOSED_ID}, {"id": DECOMPOSED_ID}]})


def test_live_node_id_is_spelt_as_in_addresses():
    overrides = {"system.nodes": [{"id": COMPOSED_ID}], "backend.zmq.addresses": {DECOMPOSED_ID: "127.0.0.1:7400"}}
    assert hwctl.load_rig("edge", overrides).system.ids == [DECOMPOSED_ID]


def test_default_max_wait_accepts_normal_queue_of_slow_tasks():
    overrides = {"system.nodes": [{"id": "a", "service_rate": 0.02, "arrival_rate": 0.012}], "system.period_s": 600}
    assert hwctl.run("edge", duration="10h", set=overrides).metrics["failed"] == 0


def test_draw_rates_samples_only_missing_rates():
    nodes = plan_from_csv("id,lat,lon,arrival_rate\na,1,1,3\nb,1,2,\n", draw_rates=True).nodes
    assert nodes[0].arrival_rate == 3
    assert 0 < nodes[1].arrival_rate < nodes[1].capacity


def test_links_accept_networkx_graph():
    expected_flows = plan_from_csv(NODES_CSV, LINKS_CSV).flows
    assert expected_flows
    assert hwctl.plan_edge("nodes.csv", nx.Graph([("north", "south", {"delay_s": 0.01})])).flows == expected_flows


def test_derived_delays_grow_with_distance():
    Path("sites.csv").write_text(SITES_CSV)
    links = hwctl.load_rig("edge", {"system.nodes": "sites.csv", "system.draw_rates": True}).system.links
    delays_s = {(link.a, link.b): link.delay_s for link in links}
    assert delays_s["1", "2"] == 0.1
    assert sorted(links, key=lambda link: link.delay_s)[1].b == "3"
    assert max(link.delay_s for link in links) == 0.2


@pytest.mark.parametrize("node_count", [2, 15, 400])
def test_derived_links_form_connected_graph_of_max_degree_three(node_count):
    cluster = hwctl.load_rig("edge", {"system.nodes": node_count}).system
    graph = nx.Graph((link.a, link.b) for link in cluster.links)
    assert len(graph) == node_count
    assert nx.is_connected(graph)
    assert max(degree for _, degree in graph.degree) <= 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"faults": [{"node": "n99", "at_s": 1}]}, r'faults\[0\]: unknown node "n99"'),
        ({"faults": [{"node": "n1", "at_s": 1}, {"node": "n1", "at_s": 5}]}, "still down at 5 s"),
        ({"workload.pattern": "trace"}, "workload.trace is missing"),
        ({"workload.trace": "trace.csv"}, 'workload.pattern is "drift"'),
        ({"system.nodes": 10**9}, "expected 1 to 200,000 nodes"),
    ],
)
def test_invalid_scenario_is_rejected(overrides, message):
    with pytest.raises(hwctl.InputError, match=message):
        hwctl.load_rig("edge", overrides)


def test_cpu_percentage_column_is_ignored():
    nodes_csv = "id,service_rate,arrival_rate,CPU %\nnorth,10,9,40\nsouth,10,1,50\n"
    assert plan_from_csv(nodes_csv, LINKS_CSV).nodes == plan_from_csv(NODES_CSV, LINKS_CSV).nodes
