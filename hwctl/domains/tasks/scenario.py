"""Rig parsing that the edge and mesh domains share: common columns, node ids and the `[[faults]]` tables."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hwctl.core.domain import Scenario
from hwctl.core.errors import InputError, check_unique
from hwctl.core.tables.header_detection import Headings
from hwctl.core.tables.reader import TableRow, read_rows
from hwctl.domains.tasks.node_ids import NodeIds, normalise_id
from hwctl.domains.tasks.types import Outage

ID_ALIASES = ("node_id", "site_id", "node", "site", "name")
"""The column headings that are accepted instead of `id`."""
WORKER_HEADINGS = Headings(
    aliases=("worker_count", "num_workers"),
    related_pattern=(
        "(n|no|nr|num|number|max|total)?(of)?(v?cpu|logical|physical|processor|worker|node|host)?"
        "(cores?|v?cpus?|threads?|processors|procs?|processes|workers?|slots|replicas|concurrency|parallelism)(count)?"
        "(each|total|(per)?(node|site|host|server|device|machine|instance))?"
    ),
)
ARRIVAL_RATE_HEADINGS = Headings(
    related_pattern=(
        "(mean|avg|average|peak)?(arrivals?.*|lambda|λ|(work)?load|demand|traffic|rate|[rq]p[sm]|"
        "(task|job|req|request|queries|query)s?(rate|(per)?(s|sec|second|min|minute|h|hour)))|"
        "(load|demand|traffic|rate)(task|job|req|[rq]ps).*"
    )
)


def normalise_row_ids[T: Struct](rows: list[TableRow[T]], addressed_node_ids: Collection[str]) -> list[TableRow[T]]:
    """Give the `id` of each row its canonical spelling, and check that the ids are unique.

    Args:
        rows: The rows of a table of nodes or devices.
        addressed_node_ids: The node ids in the rig's `[backend.NAME.addresses]` tables, whose spellings take
            precedence.

    Returns:
        The rows, with each id spelt as in `addressed_node_ids` if it is there, and otherwise in Unicode normal form C.

    Raises:
        InputError: If two ids are equivalent.
    """
    addressed_ids = NodeIds(addressed_node_ids)
    located_ids = []
    normalised_rows = []
    for row in rows:
        location: str = row.location
        row_struct: Any = row.value
        node_id = (
            addressed_ids.resolve(location, row_struct.id)
            if row_struct.id in addressed_ids
            else normalise_id(row_struct.id)
        )
        located_ids.append((location, node_id))
        normalised_rows.append(row if node_id == row_struct.id else TableRow(location, replace(row_struct, id=node_id)))
    check_unique("id", located_ids)
    return normalised_rows


def read_outages(fault_tables: list[Any], node_ids: NodeIds, rig_path: Path) -> list[Outage]:
    """Parse and validate a rig's faults.

    Args:
        fault_tables: The rig's `[[faults]]` tables.
        node_ids: The ids of the rig's nodes.
        rig_path: The path of the rig file, for error messages.

    Returns:
        The outages, sorted by start time.

    Raises:
        InputError: If a fault is malformed, names an unknown node, or overlaps another fault of the same node.
    """
    rows = sorted(read_rows(fault_tables, Outage, rig_path, "faults"), key=lambda row: row.value.at_s)
    recovery_times_s: dict[str, float] = {}
    outages = []
    for location, raw_outage in rows:
        outage = replace(raw_outage, node=node_ids.resolve(location, raw_outage.node))
        if outage.at_s <= recovery_times_s.get(outage.node, -1):
            raise InputError(f'{location}: "{outage.node}" is still down at {outage.at_s:g} s from an earlier fault')
        recovery_times_s[outage.node] = outage.at_s + (outage.for_s or math.inf)
        outages.append(outage)
    return outages


def list_addressed_nodes(raw: Scenario) -> list[str]:
    """Return the ids of the real nodes: those that have an entry in a `[backend.NAME.addresses]` table of the rig."""
    node_ids: list[str] = []
    for backend_table in raw.backend_tables.values():
        if isinstance(backend_table, dict) and isinstance(backend_table.get("addresses"), dict):
            node_ids.extend(backend_table["addresses"])
    return node_ids
