"""The reader and validator of an edge rig's `[system]`, `[workload]` and `[[faults]]` tables."""

from collections.abc import Collection
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from msgspec.structs import asdict, replace

from hwctl.core.domain import Scenario
from hwctl.core.errors import InputError
from hwctl.core.options import Seconds, convert
from hwctl.core.tables.header_detection import Headings
from hwctl.core.tables.reader import TableRow, locate_table, read_rows
from hwctl.domains.edge import topology
from hwctl.domains.edge.demand import Demand
from hwctl.domains.edge.trace import read_trace
from hwctl.domains.edge.types import Cluster, ClusterSettings, Link, Node, Site
from hwctl.domains.tasks.node_ids import NodeIds
from hwctl.domains.tasks.scenario import (
    ARRIVAL_RATE_HEADINGS,
    ID_ALIASES,
    WORKER_HEADINGS,
    list_addressed_nodes,
    normalise_row_ids,
    read_outages,
)

MAX_NODES = 200_000
MAX_FULLY_CONNECTED_NODES = 200
MAX_WAIT_SERVICE_TIMES = 60
"""The default `max_wait_s` is at least this many service times, so that a normal queue of slow tasks is accepted."""
_LAN_DELAY_S = 0.002
"""The delay that is assumed for a link between live nodes until it is measured."""
_NODE_HEADINGS = {
    "id": Headings(ID_ALIASES),
    "service_rate": Headings(related_pattern="(max)?(capacity|throughput).*|mu|μ|(service|processing)(time|rate).*"),
    "arrival_rate": ARRIVAL_RATE_HEADINGS,
    "workers": WORKER_HEADINGS,
    "latitude": Headings(("lat",), related_pattern="(gps|geo|site)?lat(deg|degrees|dd|n)?", is_additive=False),
    "longitude": Headings(
        ("lon", "lng", "long"), related_pattern="(gps|geo|site)?(lon|lng|long)(deg|degrees|dd|e)?", is_additive=False
    ),
}
_LINK_HEADINGS = {
    "a": Headings(("from", "source")),
    "b": Headings(("to", "target")),
    "delay_s": Headings(related_pattern=".*(latency|rtt|roundtrip).*|ping.*|ms"),
}


class _LiveLink(Link, frozen=True):
    """A link between live nodes, whose delay is optional because it is measured."""

    delay_s: Seconds = _LAN_DELAY_S


class _SystemTable(ClusterSettings, frozen=True):
    """A rig's `[system]` table, in which `nodes` and `links` are still unparsed values such as file names."""

    nodes: Any = None
    links: Any = None
    draw_rates: bool = False
    draw_seed: Annotated[int, Meta(ge=0, description="an integer, zero or more")] = 0
    delay_range_s: tuple[Seconds, Seconds] = (0.1, 0.2)


def read_scenario(raw: Scenario, rig_path: Path) -> Scenario:
    """Validate the tables of an edge rig, and read the files that they name.

    Args:
        raw: The rig's tables as they were parsed from TOML.
        rig_path: The rig file. Error messages name it, and relative paths start from its directory.

    Returns:
        The scenario as a `Cluster`, a `Demand` and a list of `Outage`.

    Raises:
        InputError: A value is missing or invalid, or a file cannot be read.
    """
    system_table = convert(raw.system, _SystemTable, rig_path, "system")
    addressed_node_ids = list_addressed_nodes(raw)
    is_live = bool(addressed_node_ids)
    if is_live and system_table.nodes is None:
        system_table = replace(system_table, nodes=[{"id": node_id} for node_id in addressed_node_ids])
    node_rows = _read_nodes(system_table, rig_path, addressed_node_ids)
    nodes = [row.value for row in node_rows]
    node_ids = NodeIds(node.id for node in nodes)
    cluster_settings = {name: getattr(system_table, name) for name in ClusterSettings.__struct_fields__}
    if "max_wait_s" not in raw.system:
        min_service_rate = min((node.service_rate for node in nodes if not node.guessed), default=np.inf)
        cluster_settings["max_wait_s"] = max(system_table.max_wait_s, MAX_WAIT_SERVICE_TIMES / min_service_rate)
    if system_table.links is None:
        links = _build_default_links(system_table, node_rows, rig_path, is_live)
    else:
        links = _read_links(system_table.links, node_ids, rig_path, is_live)
    demand = _read_demand(raw.workload, node_ids, rig_path)
    return Scenario(Cluster(nodes, links, **cluster_settings), demand, read_outages(raw.faults, node_ids, rig_path))


def _read_nodes(
    system_table: _SystemTable, rig_path: Path, addressed_node_ids: Collection[str]
) -> list[TableRow[Node]]:
    """Read the table `system.nodes`, or generate random nodes if it is a count.

    Missing rates are sampled if the nodes are generated or `draw_rates` is set. Otherwise, they get placeholders if the
    cluster is live, which a non-empty `addressed_node_ids` indicates.

    Returns:
        A row for each node, with its id normalised.

    Raises:
        InputError: The table is missing, invalid, empty or too large, or lacks a rate that neither rule fills in.
    """
    rng = np.random.default_rng(system_table.draw_seed)
    if system_table.nodes is None:
        raise InputError(
            f"{rig_path}: system.nodes is missing; expected a table file, a list of nodes, or a node count"
        )
    is_generated = type(system_table.nodes) is int
    if is_generated:
        if not 1 <= system_table.nodes <= MAX_NODES:
            raise InputError(f"{rig_path}: system.nodes is {system_table.nodes}; expected 1 to {MAX_NODES:,} nodes")
        site_rows = [TableRow(str(rig_path), site) for site in topology.sample_sites(system_table.nodes, rng)]
    else:
        # The links are read here only if a row may be a total.
        get_linked_ids = cache(lambda: _read_linked_ids(system_table.links, rig_path, bool(addressed_node_ids)))
        site_rows = read_rows(
            system_table.nodes,
            Site,
            rig_path,
            "system.nodes",
            _NODE_HEADINGS,
            MAX_NODES,
            is_referenced_id=lambda node_id: node_id in get_linked_ids(),
        )
    table_location = locate_table(system_table.nodes, rig_path, "system.nodes")
    if not site_rows:
        raise InputError(f"{table_location} has 0 nodes; expected 1 to {MAX_NODES:,}")
    site_rows = normalise_row_ids(site_rows, addressed_node_ids)
    if is_generated or system_table.draw_rates:
        nodes = topology.sample_missing_rates([row.value for row in site_rows], rng)
        return [TableRow(row.location, node) for row, node in zip(site_rows, nodes, strict=True)]
    if addressed_node_ids:
        return [TableRow(location, _fill_placeholder_rates(site)) for location, site in site_rows]
    _check_rates_present(site_rows, table_location)
    return [TableRow(location, Node(**asdict(site))) for location, site in site_rows]


def _check_rates_present(site_rows: list[TableRow[Site]], table_location: str) -> None:
    for column_name in ("service_rate", "arrival_rate"):
        missing_locations = [row.location for row in site_rows if getattr(row.value, column_name) is None]
        if len(missing_locations) == len(site_rows) > 1:
            raise InputError(
                f"{table_location} gives no {column_name}; add that column, in tasks per second, "
                "or sample random rates with --draw-rates (in a rig, draw_rates = true)"
            )
        if missing_locations:
            raise InputError(f"{missing_locations[0]}: {column_name} is missing; expected tasks per second")


def _fill_placeholder_rates(site: Site) -> Node:
    filled_site = replace(site, service_rate=site.service_rate or 1.0, arrival_rate=site.arrival_rate or 0.0)
    return Node(**asdict(filled_site), guessed=site.service_rate is None)


def _build_default_links(
    system_table: _SystemTable, node_rows: list[TableRow[Node]], rig_path: Path, is_live: bool
) -> list[Link]:
    """Return the links for a rig without `system.links`, by connecting nodes whose coordinates are close.

    If `is_live` is true and a node has no coordinates, every pair of nodes is linked instead.

    Raises:
        InputError: A node has no coordinates, and the cluster either is live with over `MAX_FULLY_CONNECTED_NODES`
            nodes, or is not live and has several nodes.
    """
    nodes = [row.value for row in node_rows]
    locations_without_coordinates = [
        location for location, node in node_rows if node.latitude is None or node.longitude is None
    ]
    if locations_without_coordinates and is_live:
        if len(nodes) > MAX_FULLY_CONNECTED_NODES:
            raise InputError(
                f"{rig_path}: system.links is missing, and a cluster is fully connected by default "
                f"only up to {MAX_FULLY_CONNECTED_NODES} nodes"
            )
        return [Link(first_node.id, second_node.id, _LAN_DELAY_S) for first_node, second_node in combinations(nodes, 2)]
    if locations_without_coordinates and len(nodes) > 1:
        raise InputError(
            f"{locations_without_coordinates[0]}: no latitude and longitude to derive links from; "
            "add them, or set system.links"
        )
    return topology.derive_links(nodes, system_table.delay_range_s)


def _read_link_rows(link_source: Any, rig_path: Path, is_live: bool) -> list[TableRow[Link]]:
    """Return the rows of `link_source`, which is a file name, a list of rows or a networkx graph."""
    if hasattr(link_source, "edges"):
        link_source = _convert_graph_to_rows(link_source)
    if is_live and isinstance(link_source, list | tuple):
        link_source = [asdict(link) if isinstance(link, Link) else link for link in link_source]
    return read_rows(link_source, _LiveLink if is_live else Link, rig_path, "system.links", _LINK_HEADINGS)


def _read_linked_ids(link_source: Any, rig_path: Path, is_live: bool) -> NodeIds:
    """Return the ids that the links in `link_source` name, or no ids if it is None."""
    link_rows = [] if link_source is None else _read_link_rows(link_source, rig_path, is_live)
    return NodeIds(node_id for _, link in link_rows for node_id in (link.a, link.b))


def _read_links(link_source: Any, node_ids: NodeIds, rig_path: Path, is_live: bool) -> list[Link]:
    """Return the distinct links in `link_source`, with their ids resolved in `node_ids`."""
    rows_by_node_pair: dict[frozenset[str], TableRow[Link]] = {}
    for location, raw_link in _read_link_rows(link_source, rig_path, is_live):
        link = Link(node_ids.resolve(location, raw_link.a), node_ids.resolve(location, raw_link.b), raw_link.delay_s)
        if link.a == link.b:
            raise InputError(f'{location}: the link joins "{link.a}" to itself')
        first_row = rows_by_node_pair.setdefault(frozenset((link.a, link.b)), TableRow(location, link))
        if first_row.value.delay_s != link.delay_s:
            raise InputError(
                f"{location}: the same link has another delay_s at {first_row.location}; links are bidirectional"
            )
    return [link for _, link in rows_by_node_pair.values()]


def _convert_graph_to_rows(graph: Any) -> list[dict[str, Any]]:
    rows = []
    for first_node, second_node, delay_s in graph.edges(data="delay_s"):
        row: dict[str, Any] = {"a": str(first_node), "b": str(second_node)}
        if delay_s is not None:
            row["delay_s"] = float(delay_s)
        rows.append(row)
    return rows


def _read_demand(workload_table: dict[str, Any], node_ids: NodeIds, rig_path: Path) -> Demand:
    has_trace = "trace" in workload_table
    defaults = {"pattern": "trace"} if has_trace else {}
    demand = convert(defaults | workload_table | {"trace": []}, Demand, rig_path, "workload")
    if demand.pattern != "trace":
        if has_trace:
            raise InputError(
                f'{rig_path}: workload.trace is given, but workload.pattern is "{demand.pattern}"; set it to "trace"'
            )
        return demand
    if not has_trace:
        raise InputError(f"{rig_path}: workload.trace is missing; expected a table with time_s, node and arrival_rate")
    return replace(demand, trace=read_trace(workload_table["trace"], node_ids, rig_path))
