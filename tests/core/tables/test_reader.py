import csv
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwctl import InputError
from hwctl.core.config.rig import load_rig
from hwctl.core.tables.header_detection import Headings
from hwctl.core.tables.reader import read_rows, read_table
from hwctl.domains.edge import Link

EXPECTED_LINKS = [Link("north", "south", 0.25), Link("007", "east", 2.0)]
LINK_HEADINGS = {"a": Headings(("from",)), "b": Headings(("to",))}


def read_csv(content):
    Path("links.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return [row.value for row in read_table(Path("links.csv"), Link, LINK_HEADINGS)]


@pytest.mark.parametrize(
    "text",
    [
        "a,b,delay_s\nnorth,south,0.25\n007,east,2",
        "\ufeffa,b,delay_s\r\nnorth,south,0.25\r\n007,east,2.0\r\n",
        "a;b;delay_s\nnorth;south;0,25\n007;east;2\n",
        "From\tTo\tDelay (s)\nnorth\tsouth\t.25\n007\teast\t2e0\n",
        "Our links, in May\n\nA, B, DELAY S\n\n north , south , 0.25\n,,\n007,east,2\n\n",
        "a,b,delay_s\nnorth,south,0.25\n007,east,2\nTotal,,2.25\nAverage:,,1.125\n\nSource: our own survey\n",
        'delay_s,note,b,a,\n"0.25","slow, at times",south,north,\n2,,east,007,\n',
    ],
)
def test_read_table_accepts_csv_dialects(text):
    assert read_csv(text) == EXPECTED_LINKS


@pytest.mark.parametrize("number", ["1,200.125", "1.200,125", "1\xa0200,125", "1 200.125", "1'200.125"])
def test_read_table_accepts_unambiguous_thousands_separators(number):
    assert read_csv(f"a;b;delay_s\nx;y;{number}") == [Link("x", "y", 1200.125)]


@pytest.mark.parametrize("number", ["4,000,000", "4.000.000", "4 000 000"])
def test_read_table_accepts_repeated_thousands_separators(number):
    assert read_csv(f"a;b;delay_s\nx;y;{number}") == [Link("x", "y", 4e6)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("names", [("Malmö", "São Paulo"), ("a€", "x\N{EN DASH}y"), ("ÀÉÎÕÜàéîõü", "é")])
def test_read_table_decodes_spreadsheet_encodings(encoding, names):
    text = f"a\tb\tdelay_s\r\n{names[0]}\t{names[1]}\t1\r\n"
    assert read_csv(text.encode(encoding)) == [Link(*names, 1)]


@given(
    rows=st.lists(
        st.tuples(st.text('ab ,;"é', min_size=1).filter(lambda node_id: node_id == node_id.strip()), st.floats(0, 99))
    ),
    separator=st.sampled_from(",|"),
)
def test_read_table_round_trips_csv_writer_output(rows, separator):
    with Path("out.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(("a", "b", "delay_s"))
        writer.writerows((node_id, "b", delay_s) for node_id, delay_s in rows)
    assert read_csv(Path("out.csv").read_bytes()) == [Link(node_id, "b", delay_s) for node_id, delay_s in rows]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,delay_s\nx,y,1\n\nx,z,fast\n", 'links.csv row 4: delay_s is "fast"; expected seconds'),
        ("a,b,delay_s\nx,y,-1\n", 'row 2: delay_s is "-1"'),
        ("a,b,delay_s\nx,y,nan\n", 'row 2: delay_s is "nan"'),
        ("a,b,delay_s\nx,y\n", "row 2: delay_s is missing"),
        ("a,b,delay_s\nx,y,0,5\n", "row 2 has more cells than the header"),
        ("a;b;delay_s\nx;y;1.200\n", "ambiguous; write 1200 or 1.2000"),
        ("a\tb\tdelay_s\nx\ty\t1.200\n", "ambiguous; write 1200 or 1.2000"),
        ("a,b,delay_s\nx,y,1\nNorth Total,,1\nx,z,1\n", 'row 3: "North Total" looks like a total'),
        ("a,b,delay_s\nx,y,1\nas measured in May\n", "row 3: .* looks like a note"),
        ("a,b,delay_s\n#N/A,y,1\n", 'row 2: a is "#N/A"'),
        ("a,b\nx,y\n\na,b,delay_s\nx,z,1\n", "headers in rows 1 and 4"),
        ("a,b,delay_ms\nx,y,5\n", 'unknown column "delay_ms"; expected "delay_s", holding seconds'),
        ('a,b,delay_s,note\nx,y,1,"slow\nx,z,2,\n', "row 2 opens a quote"),
        ("a,b\nx,y\n", 'the column "delay_s" is missing'),
        ("a,b,delay_s,delay_s\nx,y,1,2\n", "two columns"),
        ("", "has no header row"),
        ("a,b,delay_s\n、,y,1\n".encode("shift-jis"), "is not UTF-8, UTF-16 or Windows-1252"),
        ('a,b,delay_s\n"x\ny",y,1\n', r'row 2: a is "x\\ny"'),
    ],
)
def test_read_table_error_names_row(content, message):
    with pytest.raises(InputError, match=message):
        read_csv(content)


def write_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save("links.xlsx")


def read_workbook(name="links.xlsx"):
    return [row.value for row in read_table(Path(name), Link, LINK_HEADINGS)]


def test_workbook_table_is_detected_and_numeric_cells_are_unambiguous():
    link_rows = [
        ["Our links"],
        [],
        [None, "From", "To", "Delay (s)"],
        [None, 7, "北", 1.234, "a note"],
        [],
        [None, "007", "b", "0,5"],
    ]
    write_workbook(Nodes=[["id", "service_rate"], ["a", 1]], Links=link_rows)
    assert read_workbook() == [Link("7", "北", 1.234), Link("007", "b", 0.5)]


def test_workbook_error_names_sheet():
    write_workbook(May=[["a", "b", "delay_s"], ["x", "y", 1]], June=[["a", "b", "delay_s"], ["x", "y", "=1+1"]])
    assert read_workbook("links.xlsx:May") == [Link("x", "y", 1)]
    for sheet_suffix, expected_error_pattern in (
        ("", "as links.xlsx:May or"),
        (":June", "June row 2: .* never calculated"),
        (":Mai", '"May"'),
    ):
        with pytest.raises(InputError, match=expected_error_pattern):
            read_workbook(f"links.xlsx{sheet_suffix}")


def test_workbook_formula_uses_cached_value():
    write_workbook(Links=[["a", "b", "delay_s"], ["x", "y", 1], [], ["x", "z", "=1+1"], ["y", "z", 3]])
    with zipfile.ZipFile("links.xlsx") as source_archive, zipfile.ZipFile("saved.xlsx", "w") as target_archive:
        for member_name in source_archive.namelist():
            target_archive.writestr(
                member_name, re.sub(rb"</f><v ?/?>(</v>)?", b"</f><v>2</v>", source_archive.read(member_name))
            )
    assert [link.delay_s for link in read_workbook("saved.xlsx")] == [1, 2, 3]


def test_workbook_merged_cell_applies_to_all_its_rows():
    write_workbook(Links=[["a", "b", "delay_s"], ["x", "y", 1], [None, "z"], ["y", "z", 3]])
    workbook = openpyxl.load_workbook("links.xlsx")
    workbook.active.merge_cells("A2:A3")
    workbook.active.merge_cells("C2:C3")
    workbook.save("links.xlsx")
    assert read_workbook() == [Link("x", "y", 1), Link("x", "z", 1), Link("y", "z", 3)]


def read_mesh_devices(file_name):
    return load_rig("mesh", {"system.devices": file_name}).system.devices


def test_sheet_detection_ignores_other_table_types_and_rejects_competing_headers():
    device_rows = [["id", "cpu_hz", "arrival_rate"], ["a", 1e9, 1]]
    trace_rows = [["time_s", "node", "arrival_rate"], [0, "b", 1]]
    write_workbook(Trace=trace_rows, May=device_rows)
    assert [device.id for device in read_mesh_devices("links.xlsx")] == ["a"]
    write_workbook(May=device_rows, June=[["id", "cpu_hz"], ["a", 2e9]])
    with pytest.raises(InputError, match="several sheets"):
        read_mesh_devices("links.xlsx")


def test_headings_accept_units():
    Path("devices.csv").write_text("Device,CPU (Hz),X (meters),Y [m],Arrival rate (jobs/s)\na,2e9,3,4,5\n")
    [device] = read_mesh_devices("devices.csv")
    assert device.cpu_hz == 2e9
    assert device.x_m == 3
    assert device.y_m == 4
    assert device.arrival_rate == 5


@pytest.mark.parametrize(
    "heading", ["cpu", "CPU (GHz)", "x_km", "pos_x", "arrival rate (k/s)", "arrival_rate [1000/s]"]
)
def test_optional_column_with_other_unit_is_rejected(heading):
    Path("devices.csv").write_text(f"id,{heading}\na,2000\n")
    with pytest.raises(InputError, match="unknown column"):
        read_mesh_devices("devices.csv")


@pytest.mark.parametrize(
    ("heading", "field_name"),
    [
        ("GHz", "cpu_hz"),
        ("Clock speed", "cpu_hz"),
        ("Frequency (MHz)", "cpu_hz"),
        ("Cores", "workers"),
        ("cores per node", "workers"),
        ("Max CPU frequency", "cpu_hz"),
        ("numThreads", "workers"),
        ("Latitude", "y_m"),
        ("Requests/s", "arrival_rate"),
    ],
)
def test_column_of_known_quantity_is_not_ignored(heading, field_name):
    Path("devices.csv").write_text(f"id,{heading}\na,\nb,2\n")
    with pytest.raises(InputError, match=re.escape(f'unknown column "{heading}"; expected "{field_name}"')):
        read_mesh_devices("devices.csv")


@pytest.mark.parametrize("heading", ["CPU %", "Load (%)", "band (GHz)", "radio_freq", "wifi_ghz", "clock_skew"])
def test_column_of_other_quantity_is_ignored(heading):
    Path("devices.csv").write_text("id\na\n")
    expected_devices = read_mesh_devices("devices.csv")
    Path("devices.csv").write_text(f"id,{heading}\na,5\n")
    assert read_mesh_devices("devices.csv") == expected_devices


def test_related_column_is_ignored_if_it_holds_text_or_field_is_present():
    Path("devices.csv").write_text("id,Processor,cores,worker count,score\na,Cortex-A76,4,3,9\n")
    [device] = read_mesh_devices("devices.csv")
    assert device.workers == 3


def test_row_limit_applies_to_inline_rows():
    assert len(read_rows(EXPECTED_LINKS, Link, Path("rig.toml"), "system.links", max_rows=2)) == 2
    with pytest.raises(InputError, match=r"rig\.toml: system\.links has more than the limit of 1 row"):
        read_rows(EXPECTED_LINKS, Link, Path("rig.toml"), "system.links", max_rows=1)


def test_row_limit_is_exact_and_excludes_footer():
    assert len(read_csv("a,b,delay_s\nx,y,1\nx,z,1\nTotal,,2\n")) == 2
    assert len(read_table(Path("links.csv"), Link, {}, max_rows=2)) == 2
    with pytest.raises(InputError, match="limit of 1 row"):
        read_table(Path("links.csv"), Link, {}, max_rows=1)


@pytest.mark.parametrize("name", [r"data\nodes.csv", r"data\sites.csv", r"C:\Users\n.csv", r"a\\b.csv", r"a\u0000.csv"])
def test_windows_path_error_suggests_forward_slashes(name):
    Path("rig.toml").write_text(f'domain = "edge"\nsystem.nodes = "{name}"\n')
    with pytest.raises(InputError, match="write / and not"):
        load_rig("rig.toml")
