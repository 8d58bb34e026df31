"""Graph functions for the couplers between a node's qubits and for the links between nodes."""

from math import ceil, sqrt

import networkx as nx
import numpy as np

from hwctl.core.jit.arrays import IntArray
from hwctl.domains.quantum.types import Fleet, Topology


def build_edges(shape: Topology, vertex_count: int) -> list[tuple[int, int]]:
    """Return the sorted, undirected edges of a named topology, such as "ring". Vertices are numbered from 0."""
    if shape == "grid":
        side_length = ceil(sqrt(vertex_count))
        square_grid = nx.convert_node_labels_to_integers(nx.grid_2d_graph(side_length, side_length))
        graph = square_grid.subgraph(range(vertex_count))
    else:
        graph_builders = {
            "line": nx.path_graph,
            "ring": nx.cycle_graph,
            "star": nx.star_graph,
            "full": nx.complete_graph,
        }
        graph = graph_builders[shape](range(vertex_count))
    return sorted(
        (min(source_vertex, target_vertex), max(source_vertex, target_vertex))
        for source_vertex, target_vertex in graph.edges
        if source_vertex != target_vertex
    )


def compute_hop_counts(fleet: Fleet) -> IntArray:
    """Return the matrix of shortest path lengths between the nodes of `fleet`, with -1 where there is no path."""
    node_ids = [node.id for node in fleet.nodes]
    graph: nx.Graph[str] = nx.empty_graph(node_ids)
    graph.add_edges_from(fleet.links)
    hop_counts = nx.floyd_warshall_numpy(graph, node_ids)
    return np.where(np.isfinite(hop_counts), hop_counts, -1).astype(np.int64)
