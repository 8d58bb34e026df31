"""A reference solver that minimises the worst node's latency with SciPy's SLSQP, assuming M/M/1 queues.

It shares no model or solver code with hwctl.
"""

import numpy as np
from scipy.optimize import linprog, minimize

from hwctl.domains.edge import Cluster


class SlsqpSolver:
    """A reference solver that minimises a cluster's highest node latency with SciPy's SLSQP.

    An arc is one direction of a link, or a node's loop to itself. The variables, `shares`, have one entry per arc: the
    fraction of the source node's tasks that take that arc.
    """

    def __init__(self, cluster: Cluster) -> None:
        node_indices = {node_id: index for index, node_id in enumerate(cluster.ids)}
        arcs = [(index, index, 0.0) for index in node_indices.values()]
        for link in cluster.links:
            arcs.append((node_indices[link.a], node_indices[link.b], link.delay_s))
            arcs.append((node_indices[link.b], node_indices[link.a], link.delay_s))
        self.sources, self.targets, self.delays_s = map(np.array, zip(*arcs, strict=True))
        self.capacities = np.array([node.service_rate * node.workers for node in cluster.nodes], float)
        self.max_utilisation = cluster.max_utilisation
        self.max_loads = self.max_utilisation * self.capacities
        arrival_rates = np.array([node.arrival_rate for node in cluster.nodes], float)
        identity_matrix = np.eye(len(node_indices))
        self.source_matrix = identity_matrix[:, self.sources]
        """The matrix that sums the values of each node's outgoing arcs."""
        self.load_matrix = identity_matrix[:, self.targets] * arrival_rates[self.sources]
        """The matrix that maps shares to the load of each node."""

    def compute_sojourn_times_s(self, shares: np.ndarray) -> np.ndarray:
        """Return, for each arc, the mean time that a task spends queued and running at the arc's target node."""
        return 1 / np.maximum(self.capacities - self.load_matrix @ shares, 1e-9)[self.targets]

    def compute_latencies_s(self, shares: np.ndarray) -> np.ndarray:
        """Return, for each node, the mean latency of the tasks that originate there, wherever they run."""
        return self.source_matrix @ (shares * (self.compute_sojourn_times_s(shares) + self.delays_s))

    def compute_jacobian(self, shares: np.ndarray) -> np.ndarray:
        """Return the derivative of each node's latency with respect to each of `shares`."""
        sojourn_times_s = self.compute_sojourn_times_s(shares)
        congestion_terms = (self.source_matrix * shares * sojourn_times_s**2) @ self.load_matrix[self.targets]
        return self.source_matrix * (sojourn_times_s + self.delays_s) + congestion_terms

    def minimise_peak_utilisation(self) -> tuple[float, np.ndarray]:
        """Minimise the utilisation of the busiest node. Return that utilisation, and the shares that achieve it."""
        node_count, arc_count = self.source_matrix.shape
        solution = linprog(
            np.eye(arc_count + 1)[-1],
            A_ub=np.column_stack([self.load_matrix, -self.capacities]),
            b_ub=np.zeros(node_count),
            A_eq=np.column_stack([self.source_matrix, np.zeros(node_count)]),
            b_eq=np.ones(node_count),
        )
        return solution.fun, solution.x[:-1]

    def minimise_worst_latency_s(self, start_count: int, seed: int = 0) -> float:
        """Run SLSQP from `start_count` starting points, and return the lowest worst-node latency that it finds.

        The result is infinity if no plan can keep every node within `max_utilisation`. It is also infinity if every
        SLSQP run ends with a plan that exceeds that limit.
        """
        peak_utilisation, feasible_shares = self.minimise_peak_utilisation()
        if peak_utilisation > self.max_utilisation:
            return np.inf
        rng = np.random.default_rng(seed)
        local_start_weights = self.sources == self.targets
        random_start_weights = [rng.exponential(size=len(feasible_shares)) for _ in range(start_count - 1)]
        return min(
            self._run_slsqp(self._make_feasible(self._normalise_shares(start_weights), feasible_shares))
            for start_weights in [local_start_weights, *random_start_weights]
        )

    def _normalise_shares(self, shares: np.ndarray) -> np.ndarray:
        return shares / (self.source_matrix @ shares)[self.sources]

    def _make_feasible(self, shares: np.ndarray, feasible_shares: np.ndarray) -> np.ndarray:
        """Interpolate from `shares` towards `feasible_shares` just far enough to satisfy the utilisation cap."""
        loads = self.load_matrix @ shares
        feasible_loads = self.load_matrix @ feasible_shares
        is_over_cap = loads > self.max_loads
        interpolation_weight = (
            (self.max_loads - feasible_loads)[is_over_cap] / (loads - feasible_loads)[is_over_cap]
        ).min(initial=1)
        return interpolation_weight * shares + (1 - interpolation_weight) * feasible_shares

    def _run_slsqp(self, initial_shares: np.ndarray) -> float:
        """Run SLSQP once. Return the worst-node latency, or infinity if the plan exceeds the utilisation cap."""
        # Epigraph form: the variables are the shares and an upper bound on every latency, which is the objective.
        node_count, arc_count = self.source_matrix.shape
        objective_gradient = np.eye(arc_count + 1)[-1]
        zero_column = np.zeros((node_count, 1))
        one_column = np.ones((node_count, 1))
        source_matrix = np.hstack([self.source_matrix, zero_column])
        load_matrix = np.hstack([self.load_matrix, zero_column])
        solution = minimize(
            lambda variables: variables[-1],
            np.append(initial_shares, self.compute_latencies_s(initial_shares).max()),
            jac=lambda variables: objective_gradient,
            method="SLSQP",
            bounds=[(0, None)] * (arc_count + 1),
            constraints=[
                {
                    "type": "eq",
                    "fun": lambda variables: source_matrix @ variables - 1,
                    "jac": lambda variables: source_matrix,
                },
                {
                    "type": "ineq",
                    "fun": lambda variables: self.max_loads - load_matrix @ variables,
                    "jac": lambda variables: -load_matrix,
                },
                {
                    "type": "ineq",
                    "fun": lambda variables: variables[-1] - self.compute_latencies_s(variables[:-1]),
                    "jac": lambda variables: np.hstack([-self.compute_jacobian(variables[:-1]), one_column]),
                },
            ],
            options={"maxiter": 300, "ftol": 1e-7},
        )
        shares = self._normalise_shares(np.maximum(solution.x[:-1], 0))
        is_feasible = (self.load_matrix @ shares <= self.max_loads + 1e-5).all()
        return float(self.compute_latencies_s(shares).max()) if is_feasible else np.inf
