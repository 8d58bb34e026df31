"""The edge clusters that the benchmarks and tests use."""

import csv
import json
from pathlib import Path

import numpy as np
from msgspec.structs import replace

import hwctl
from hwctl.domains.edge import Cluster, Link, Node


def generate_cluster(node_count: int, seed: int) -> Cluster:
    """Generate a random cluster in the same way as the built-in rig `edge`."""
    return hwctl.load_rig("edge", {"system.nodes": node_count, "system.draw_seed": seed}).system


def load_reference_cases(data_directory: Path) -> list[tuple[Cluster, float]]:
    """Load the clusters of `edge/cases.json` in `data_directory`, each with its best known worst-node latency."""
    cases = []
    for case in json.loads((data_directory / "edge" / "cases.json").read_text()):
        node_rates = zip(case["service"], case["arrival"], strict=True)
        nodes = [
            Node(str(index), *service_and_arrival_rates) for index, service_and_arrival_rates in enumerate(node_rates)
        ]
        links = [
            Link(str(first_node_index), str(second_node_index), delay_s)
            for (first_node_index, second_node_index), delay_s in zip(case["links"], case["delay"], strict=True)
        ]
        cases.append((Cluster(nodes, links), case["best_known"]))
    return cases


def load_eua_cluster(data_directory: Path, seed: int, site_count: int | None = None) -> Cluster:
    """Build a cluster whose nodes are the Melbourne base stations of the EUA dataset in `data_directory`.

    The cluster has `site_count` randomly selected stations, or all stations if `site_count` is None. Each node's
    service rate and arrival rate are random.
    """
    with (data_directory / "eua" / "site-optus-melbCBD.csv").open(newline="") as file:
        site_tables = [
            {"id": row["SITE_ID"], "latitude": float(row["LATITUDE"]), "longitude": float(row["LONGITUDE"])}
            for row in csv.DictReader(file)
        ]
    selected_sites = [
        site_tables[index] for index in np.random.default_rng(seed).permutation(len(site_tables))[:site_count]
    ]
    overrides = {"system.nodes": selected_sites, "system.draw_rates": True, "system.draw_seed": seed}
    return hwctl.load_rig("edge", overrides).system


def generate_skewed_cluster(node_count: int, seed: int) -> Cluster:
    """Generate a random cluster with uneven demand, by multiplying each node's arrival rate by a log-normal factor.

    In most such clusters, every plan exceeds `max_utilisation` on some node.
    """
    cluster = generate_cluster(node_count, seed)
    demand_factors = np.random.default_rng(seed).lognormal(0, 0.6, node_count).tolist()
    nodes = [
        replace(node, arrival_rate=node.arrival_rate * demand_factor)
        for node, demand_factor in zip(cluster.nodes, demand_factors, strict=True)
    ]
    return Cluster(nodes, cluster.links)


def generate_star_cluster(node_count: int, seed: int) -> Cluster:
    """Generate a star-shaped cluster: one high-capacity hub, and `node_count - 1` nodes that link only to the hub."""
    leaf_nodes = generate_cluster(node_count - 1, seed).nodes
    hub = Node("hub", service_rate=2.0 * node_count, arrival_rate=10.0)
    return Cluster([hub, *leaf_nodes], [Link("hub", leaf.id, 0.1) for leaf in leaf_nodes])
