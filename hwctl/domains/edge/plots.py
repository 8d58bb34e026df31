"""The report's map of an edge cluster, with its task flows and node utilisation."""

import math
from collections import Counter
from typing import override

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from hwctl.core.jit.arrays import FloatArray, IntArray
from hwctl.domains.edge.types import Cluster, Observation, Plan
from hwctl.domains.tasks.plots import MAX_VECTOR_NODES, TaskPlotter

_MAX_ARROWS = 150
_MIN_RELATIVE_FLOW = 0.02
"""A flow of at most this fraction of the largest flow gets no arrow."""
_MAX_AVERAGED_STEPS = 200


class EdgePlotter(TaskPlotter):
    """A plotter that draws the cluster as a map, with an arrow for each large flow of forwarded tasks."""

    title = "The cluster"
    system: Cluster

    @override
    def draw(self, figure: Figure) -> str:
        node_indices = {node_id: node_index for node_index, node_id in enumerate(self.system.ids)}
        link_ends = [(node_indices[link.a], node_indices[link.b]) for link in self.system.links]
        link_index_pairs = np.array(link_ends, int).reshape(-1, 2)
        axes = figure.subplots()
        positions = self._compute_node_positions(link_index_pairs)
        self.draw_map(axes, positions, link_index_pairs, [node.workers for node in self.system.nodes])

        mean_flow_rates = self._compute_mean_flows(node_indices)
        max_flow_rate = max(mean_flow_rates.values(), default=0)
        drawn_flows = [
            (node_index_pair, flow_rate)
            for node_index_pair, flow_rate in mean_flow_rates.most_common(_MAX_ARROWS)
            if flow_rate > _MIN_RELATIVE_FLOW * max_flow_rate
        ]
        if not drawn_flows:
            return f"{self.map_caption} No plan forwarded a task."
        margin_pt = min(5000 / len(positions), 330) ** 0.5 / 2 + 1  # in points: about the radius of a node's marker
        for (source_index, target_index), flow_rate in drawn_flows:
            tail_width = min(margin_pt, 6) * flow_rate / max_flow_rate + 0.4
            head_width = tail_width + margin_pt / 2
            head_length = margin_pt / 1.5 + tail_width / 2
            arrow = FancyArrowPatch(
                positions[source_index],
                positions[target_index],
                arrowstyle=f"simple,tail_width={tail_width},head_width={head_width},head_length={head_length}",
                connectionstyle="arc3,rad=0.12",
                shrinkA=margin_pt,
                shrinkB=margin_pt,
                color="C0",
                lw=0,
            )
            axes.add_patch(arrow)
        return (
            f"{self.map_caption} Arrows are the largest mean flows; the widest is {max_flow_rate:.3g} tasks per second."
        )

    def _compute_mean_flows(self, node_indices: dict[str, int]) -> Counter[tuple[int, int]]:
        """Return the mean tasks per second that the run's plans forwarded, keyed by (source, target) node indices.

        The mean covers at most `_MAX_AVERAGED_STEPS` evenly spaced steps.
        """
        mean_flow_rates = Counter[tuple[int, int]]()
        sampled_steps = self.downsampled_run.sampled_steps
        averaged_steps = sampled_steps[:: len(sampled_steps) // _MAX_AVERAGED_STEPS + 1]
        for step in averaged_steps:
            observation: Observation = step.observation
            plan: Plan = step.action
            shares_and_rates = [
                (plan.kinds.get(handler_name, plan.shares), estimates.arrival_rate)
                for handler_name, estimates in observation.kinds.items()
            ]
            if not shares_and_rates:
                shares_and_rates = [(plan.shares, observation.arrival_rate)]
            for shares, arrival_rates in shares_and_rates:
                for node_id, neighbour_shares in shares.items():
                    source_index = node_indices[node_id]
                    for neighbour_id, share in neighbour_shares.items():
                        flow_rate = share * arrival_rates[source_index] / len(averaged_steps)
                        mean_flow_rates[source_index, node_indices[neighbour_id]] += flow_rate  # type: ignore[assignment]
        return mean_flow_rates

    def _compute_node_positions(self, link_index_pairs: IntArray) -> FloatArray:
        """Return each node's x and y on the map, using the first of these layouts that applies.

        - Longitude and latitude, if every node has them and at least two positions differ.
        - A grid, if there are more than `MAX_VECTOR_NODES` nodes.
        - A spring layout of the links in `link_index_pairs`.
        """
        coordinates = np.array([(node.longitude, node.latitude) for node in self.system.nodes], float)
        if not np.isnan(coordinates).any() and np.ptp(coordinates, axis=0).any():
            return coordinates
        node_count = len(coordinates)
        if node_count > MAX_VECTOR_NODES:
            grid_rows, grid_columns = np.divmod(np.arange(node_count), math.isqrt(2 * node_count))
            return np.column_stack([grid_columns, -grid_rows]).astype(float)
        import networkx as nx

        graph: nx.Graph[int] = nx.empty_graph(node_count)
        graph.add_edges_from(link_index_pairs.tolist())
        return np.array(list(nx.spring_layout(graph, seed=0).values()))
