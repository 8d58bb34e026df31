"""The detection of totals and averages among the rows of a table."""

from pathlib import Path

import openpyxl
import pytest

from hwctl import InputError, load_rig
from hwctl.core.tables.reader import read_table
from hwctl.domains.edge.types import Link, Site

HEADER = "id,service_rate,arrival_rate,workers\n"
NODES_CSV = HEADER + "oslo,20.5,6,1\nbergen,8,1.25,1\n"


def read_node_ids(text):
    Path("nodes.csv").write_text(text, encoding="utf-8")
    return [row.value.id for row in read_table(Path("nodes.csv"), Site, {})]


@pytest.mark.parametrize(
    "footer",
    [
        "Total,28.5,7.25,2",
        "TOTAL:,29,7.3,",
        "Grand Total,14.25,7.25,1",
        "Norway total,28.5,7.25,2",
        "All sites,28.5,7.25,2",
        "All sites,28.5,,",
        "Total,,,",
        "Total (2 nodes),,,",
        "Total,2 nodes,,",
        "Gesamt,28.5,7.25,2",
        "Итого,28.5,7.25,",
        "合计,28.5,7.25,2",
        "Total,28.5,7.25,2\nMoyenne,14.25,3.63,1\nMedian,14.25,3.625,1\nSource: survey",
    ],
)
def test_footer_whose_values_are_aggregates_is_dropped(footer):
    assert read_node_ids(NODES_CSV + footer) == ["oslo", "bergen"]


@pytest.mark.parametrize(
    ("row", "node_id"),
    [
        ("Depot Total,7,2,1", "Depot Total"),
        ("Depot Total,8,6,1", "Depot Total"),
        ("Total Energies,9,3,1", "Total Energies"),
        ("Depot Total,7,2,1\nTotal,35.5,9.25,3", "Depot Total"),
    ],
)
def test_node_named_total_is_kept_if_its_values_are_not_sums(row, node_id):
    assert read_node_ids(NODES_CSV + row) == ["oslo", "bergen", node_id]


def test_node_named_total_is_kept_between_other_nodes():
    assert read_node_ids(NODES_CSV + "Depot Total,7,2,1\nmolde,3,1,1") == ["oslo", "bergen", "Depot Total", "molde"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("Total,40,7.25,2", 'row 4: "Total" looks like a total'),
        ("Average,28.5,7.25,2", 'row 4: "Average" looks like a total'),
        ("Total,28.5,7.25,2\nmolde,3,1,1", 'row 4: "Total" looks like a total'),
        ("West Total,28.5,7.25,2\nmolde,3,1,1", 'row 4: "West Total" looks like a total'),
        ("Whole fleet,28.5,7.25,2", 'row 4: "Whole fleet" looks like a total'),
        ("Depot Total,8,6,2", 'row 4: "Depot Total" looks like a total'),
        ("Total Energies,28.5,3,2", 'row 4: "Total Energies" looks like a total'),
        ("Depot Total,,,", 'row 4: "Depot Total" looks like a total'),
        ("Summe,28.5,7.25,2\nmolde,3,1,1", 'row 4: "Summe" looks like a total'),
        ("Suma,28.5,,", 'row 4: "Suma" looks like a total'),
        ("molde,3,1,1\nTotal all sites,28.5,7.25,2", 'row 5: "Total all sites" looks like a total'),
        ("molde,3,1,1\nWest Total,11,2.25,2", 'row 5: "West Total" looks like a total'),
    ],
)
def test_ambiguous_summary_error_names_row(rows, message):
    with pytest.raises(InputError, match=message):
        read_node_ids(NODES_CSV + rows)


def test_proportional_rows_are_not_mistaken_for_total():
    assert read_node_ids(HEADER + "a,10,1,1\nb,20,2,2\nc,30,3,3") == ["a", "b", "c"]


@pytest.mark.parametrize("node_id", ["Depot Total", "depot"])
def test_link_whose_delay_is_sum_of_other_delays_is_kept(node_id):
    Path("links.csv").write_text(f"a,b,delay_s\np,q,1\np,r,2\np,s,1\np,t,1\n{node_id},p,5\n")
    assert read_table(Path("links.csv"), Link, {})[-1].value == Link(node_id, "p", 5)


def test_total_with_thousands_separator_is_dropped():
    assert read_node_ids(HEADER + 'a,600,1,1\nb,650,2,1\nTotal,"1,250",3,2') == ["a", "b"]


def test_total_with_uncalculated_formulas_is_dropped():
    workbook = openpyxl.Workbook()
    for row in (["id", "service_rate"], ["a", 5], ["b", 7], ["Total", "=SUM(B2:B3)"]):
        workbook.active.append(row)
    workbook.save("nodes.xlsx")
    assert [row.value.id for row in read_table(Path("nodes.xlsx"), Site, {})] == ["a", "b"]


RATE_COLUMNS = "id,service_rate,arrival_rate"
LOCATED_NODES = f"{RATE_COLUMNS},latitude,longitude/a,10,4,47,8/b,20,8,46,6"
MULTI_WORKER_NODES = f"{RATE_COLUMNS},workers/a,10,4,2/b,20,8,4"


def load_edge_ids(table, links=()):
    """Write `table` to nodes.csv, load an edge rig with those nodes and `links`, and return its node ids.

    `table` is CSV text in which "/" separates the rows.
    """
    Path("nodes.csv").write_text(table.replace("/", "\n"))
    rig = load_rig("edge", {"system.nodes": "nodes.csv", "system.links": list(links)})
    return [node.id for node in rig.system.nodes]


@pytest.mark.parametrize("label", ["Total", "Fleet total"])
@pytest.mark.parametrize(
    ("table", "values"),
    [
        (LOCATED_NODES, "30,12,46.5,7"),
        (LOCATED_NODES, "15,12,46.5,7"),
        (LOCATED_NODES, "30,12,,"),
        (MULTI_WORKER_NODES, "15,12,6"),
        (MULTI_WORKER_NODES, "100,12,6"),
        (MULTI_WORKER_NODES, "16.7,12,6"),
    ],
)
def test_total_with_means_or_weighted_sums_is_dropped(table, label, values):
    assert load_edge_ids(f"{table}/{label},{values}") == ["a", "b"]


@pytest.mark.parametrize("row", ["Fleet total,77,12,46.5,7", "Harbour Total,30,12,40,3", "SoMa,30,12,40,3"])
def test_row_with_sums_and_own_values_is_rejected(row):
    with pytest.raises(InputError, match=r"row 4: .* looks like a total"):
        load_edge_ids(f"{LOCATED_NODES}/{row}")


@pytest.mark.parametrize(
    "rows",
    [
        "Mission,10,4/Castro,10,4/SoMa,20,4",
        "Mission,10,4/Castro,12,8/SoMa,11,3",
        "Mission,10,4/SoMa,20,8/Castro,12,3",
        "Kobe,10,4/Suma,10,4",
        "a,10,4/b,20,5/c,30,9",
        "edge-1,10,4/edge-2,20,5/edge-10,30,9",
    ],
)
def test_node_that_resembles_total_is_kept(rows):
    assert load_edge_ids(f"{RATE_COLUMNS}/{rows}") == [row.split(",")[0] for row in rows.split("/")]


@pytest.mark.parametrize("node_id", ["Data centre", "Harbour Total", "SoMa"])
def test_node_that_link_names_is_kept(node_id):
    links = [{"a": "a", "b": node_id, "delay_s": 0.1}]
    assert load_edge_ids(f"{RATE_COLUMNS}/a,10,4/b,20,5/{node_id},30,9", links) == ["a", "b", node_id]


@pytest.mark.parametrize(
    ("table", "expected_ids"),
    [
        ("id,x_m,y_m/a,10,20/b,20,10/c,30,30", ["a", "b", "c"]),
        ("id,x_m,y_m/a,10,20/b,20,10/Gateway 1,30,30", ["a", "b", "Gateway 1"]),
        ("id,x_m,y_m/a,10,20/b,20,10/Total,15,15", ["a", "b"]),
        ("id,cpu_hz/a,1e9/b,1e9/c,2e9/d,2e9/server,6e9", ["a", "b", "c", "d", "server"]),
        ("id,cpu_hz/d1,1e9/d2,1e9/d3,2e9/d4,2e9/server,6e9", ["d1", "d2", "d3", "d4", "server"]),
    ],
)
def test_coordinates_and_single_column_do_not_identify_total(table, expected_ids):
    Path("devices.csv").write_text(table.replace("/", "\n"))
    devices = load_rig("mesh", {"system.devices": "devices.csv"}).system.devices
    assert [device.id for device in devices] == expected_ids
