"""The reading of demand traces in long and wide format, with relative times or timestamps."""

from datetime import date, datetime, time
from pathlib import Path

import openpyxl
import pytest

import hwctl
from hwctl.domains.edge import trace
from hwctl.domains.edge.demand import TracePoint

NODES = [{"id": node_id, "service_rate": 10, "arrival_rate": 1} for node_id in ("oslo", "tromsø")]
EXPECTED_TRACE = [TracePoint(0, "oslo", 2.5), TracePoint(0, "tromsø", 4), TracePoint(120, "oslo", 7)]


def load_trace(file_name):
    overrides = {"system.nodes": NODES, "system.links": [], "workload.pattern": "trace", "workload.trace": file_name}
    return hwctl.load_rig("edge", overrides).workload.trace


def read_csv_trace(text):
    Path("trace.csv").write_text(text, encoding="utf-8")
    return load_trace("trace.csv")


@pytest.mark.parametrize(
    ("heading", "start", "end"),
    [
        ("time_s", "0", "120"),
        ("time_s", "1790000000", "1790000120"),
        ("time_s", "2026-10-12T23:59:00", "2026-10-13T00:01:00"),
        ("timestamp", "1790000000.25", "1790000120.25"),
        ("Timestamp", "1790000000000", "1790000120000"),
        ("_time", "1790000000000000000", "1790000120000000000"),
        ("time", "2026-10-12T23:59:00Z", "2026-10-13T00:01:00.000Z"),
        ("time", "2026-10-25T02:59:00+02:00", "2026-10-25T02:01:00+01:00"),
        ("Time (UTC)", "2026-10-12 23:59:00 UTC", "2026-10-13 00:01:00 UTC"),
        ("Date", "12.10.2026 23:59", "13.10.2026 00:01"),
        ("Time", "12/10/2026 23:59:00", "13/10/2026 00:01:00"),
        ("Time", "10/12/2026 11:59 PM", "10/13/2026 12:01 AM"),
        ("Time", "3/4/2026 9:00", "3/4/2026 9:02"),
    ],
)
def test_long_and_wide_traces_count_time_from_earliest_row(heading, start, end):
    assert (
        read_csv_trace(f"{heading},node,arrival_rate\n{end},oslo,7\n{start},oslo,2.5\n{start},tromsø,4")
        == EXPECTED_TRACE
    )
    assert read_csv_trace(f"{heading},oslo,tromsø\n{start},2.5,4\n{end},7,") == EXPECTED_TRACE


def test_relative_times_are_not_shifted():
    assert read_csv_trace("time_s,oslo\n30,2\n45,3") == [TracePoint(30, "oslo", 2), TracePoint(45, "oslo", 3)]


@pytest.mark.parametrize(
    "text",
    [
        'sep=,\n"Time","oslo","tromsø"\n2026-10-12 08:00:00,2.5,4\n2026-10-12 08:02:00,7,null',
        "OSLO;Tromsø;Total;Remarks;Time\n2,5;4;6,5;ok;2026-10-12 08:00\n7;NaN;7;;2026-10-12 08:02",
        "Date,Time,oslo,tromsø\n2026-10-12,23:59:00,2.5,4\n2026-10-13,00:01:00,7,\nTotal,,9.5,4",
        "Time,oslo,tromsø\n2026-10-12 08:00,2.5,4\n2026-10-12 08:02,7,\nSumme,9.5,4",
        "time_s,node,value,port\n0,oslo,2.5,80\n0,tromsø,4,80\n120,oslo,7,80",
        "timestamp,instance,value\n1790000000,oslo,2.5\n1790000000,tromsø,4\n1790000120,oslo,7",
    ],
)
def test_monitoring_export_is_read(text):
    assert read_csv_trace(text) == EXPECTED_TRACE


@pytest.mark.parametrize(
    ("headings", "start", "end"),
    [
        (["Time"], [datetime.fromisoformat("2026-10-12T23:59")], [datetime.fromisoformat("2026-10-13T00:01")]),
        (["Date", "Time"], [date(2026, 10, 12), time(23, 59)], [date(2026, 10, 13), time(0, 1)]),
    ],
)
def test_wide_trace_with_date_cells_is_selected_among_sheets(headings, start, end):
    workbook = openpyxl.Workbook()
    workbook.active.append(["id", "service_rate", "arrival_rate"])
    sheet = workbook.create_sheet("Trace")
    for row in ([*headings, "oslo", "tromsø"], [*start, 2.5, 4], [*end, 7]):
        sheet.append(row)
    workbook.save("cluster.xlsx")
    assert load_trace("cluster.xlsx") == EXPECTED_TRACE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "time,oslo\n01/02/2026 08:00,1\n02/02/2026 08:00,2",
            'row 3: the order of day and month in "02/02/2026 08:00"',
        ),
        ("time,oslo\n13/02/2026,1\n02/14/2026,2", 'row 3: the time is "02/14/2026"'),
        ("time,oslo\n2026-10-12T08:00Z,1\n2026-10-12T09:00,2", "row 3: .* a UTC offset in all rows or in none"),
        ("time,oslo\n0,1\n5,2", 'row 2: the time is "0"; .* seconds under the heading "time_s"'),
        ("time,oslo\n23:59:00,1\n00:01:00,2", 'row 2: the time is "23:59:00"'),
        ("time_s,oslo,tromso\n0,1,2", 'row 1: the column "tromso" names no node; did you mean "tromsø"'),
        ("time_s,oslo\n0,fast", 'row 2, column "oslo": arrival_rate is "fast"'),
        ("time_s,oslo,oslo\n0,1,2", "another arrival_rate for the same time_s"),
        ("time_s,arrival_rate\n0,1", 'the column "node" is missing'),
        ("timestamp,host,value,requests_per_s\n1790000000,oslo,1,50", 'row 1: either "value" or "requests_per_s"'),
        ("time_s,node,rate (req/min),value\n0,oslo,60,1", 'row 1: either "value" or "rate'),
        ("time_s,oslo\n", "trace.csv has no rows"),
    ],
)
def test_invalid_trace_error_names_cause(text, message):
    with pytest.raises(hwctl.InputError, match=message):
        read_csv_trace(text)


def test_wide_trace_is_limited_by_sample_count(monkeypatch):
    monkeypatch.setattr(trace, "MAX_ROWS", 3)
    assert len(read_csv_trace("time_s,oslo,tromsø\n0,1,2\n5,3,")) == 3
    with pytest.raises(hwctl.InputError, match="limit of 3 samples"):
        read_csv_trace("time_s,oslo,tromsø\n0,1,2\n5,3,4")
