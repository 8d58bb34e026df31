"""The last stage of GAN-RAO, in which NSGA-II (Deb et al., 2002) finds the trade-off between latency and energy.

The search varies four parameters that adjust the trained network's scores: the square root of the weight on energy,
the cost of offloading, the cost of each hop, and the scale of the noise.
"""

from collections.abc import Callable, Iterator

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.config import Config
from pymoo.core.problem import Problem
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting

from hwctl.core.budget import Budget
from hwctl.core.jit.arrays import FloatArray
from hwctl.domains.mesh.problem import OffloadingProblem
from hwctl.domains.mesh.types import Policy

_LOWER_BOUNDS = np.array([0.0, -4.0, -2.0, 0.0])
_UPPER_BOUNDS = np.array([10.0, 4.0, 4.0, 1.0])
_PARAMETER_COUNT = len(_LOWER_BOUNDS)
_ENERGY_PARAMETER_INDEX = 0
_OBJECTIVE_COUNT = 2
_LATENCY_OBJECTIVE_INDEX = 0
_POPULATION_SIZE = 16
_EPISODE_COUNT = 6
_TASKS_PER_DEVICE = 200
_MAX_LATENCY_RATIO = 2.0
"""The limit on latency, relative to the unmodified network's. Slower policies save energy by letting queues grow."""
_SEARCH_BUDGET_FRACTION = 0.7
"""The fraction of the budget for NSGA-II. The rest measures the result on new seeds, to remove selection bias."""


def search_pareto_front(
    build_policy: Callable[[FloatArray], Policy], problem: OffloadingProblem, budget: Budget, rng: np.random.Generator
) -> Iterator[tuple[int, FloatArray]]:
    """Search with NSGA-II for the policies on the Pareto front of latency and energy.

    The search uses `_SEARCH_BUDGET_FRACTION` of the budget. The final population is then measured on new seeds until
    the caller stops iterating, which removes the selection bias from the results.

    Args:
        build_policy: A function that returns the policy for a vector of the four search parameters.
        problem: The mesh problem whose episodes are simulated to measure each policy's latency and energy.
        budget: The budget for the search and the later measurements.
        rng: The generator for the initial population and all seeds.

    Yields:
        The number of tasks that a round simulated, and the front so far. Each row of the front is one point: its mean
        latency, its mean energy and its four parameters. The rows are in order of increasing latency.
    """

    def measure_population(population: FloatArray, seeds: list[int]) -> tuple[int, FloatArray]:
        """Simulate the policy whose parameters are in each row of `population`, once for each of `seeds`.

        Returns:
            The total number of simulated tasks, and each policy's mean latency and energy.
        """
        measurements = [
            [problem.measure_policy(build_policy(search_parameters), seed, _TASKS_PER_DEVICE) for seed in seeds]
            for search_parameters in population
        ]
        task_counts, objectives = np.split(np.array(measurements), [1], axis=-1)
        return int(task_counts.sum()), objectives.mean(axis=1)

    Config.warnings["not_compiled"] = False
    nsga2 = NSGA2(_POPULATION_SIZE, sampling=_sample_initial_population(rng))
    search_seeds = rng.integers(2**63, size=_EPISODE_COUNT).tolist()
    search_space = Problem(
        n_var=_PARAMETER_COUNT, n_obj=_OBJECTIVE_COUNT, n_ieq_constr=1, xl=_LOWER_BOUNDS, xu=_UPPER_BOUNDS
    )
    nsga2.setup(search_space, termination=("n_gen", 10**9), seed=int(rng.integers(2**31)))
    max_latency_s = 0.0
    while not nsga2.is_initialized or budget.fraction < _SEARCH_BUDGET_FRACTION:
        # In pymoo, X holds the parameters, F the objectives, and G the constraint violations.
        offspring = nsga2.ask()
        task_count, objectives = measure_population(offspring.get("X"), search_seeds)
        if not max_latency_s:
            # The first individual of the initial population is the unmodified network.
            max_latency_s = _MAX_LATENCY_RATIO * objectives[0, _LATENCY_OBJECTIVE_INDEX]
        constraint_violations = objectives[:, [_LATENCY_OBJECTIVE_INDEX]] - max_latency_s
        nsga2.tell(infills=offspring.set("F", objectives, "G", constraint_violations))
        population, objectives = nsga2.pop.get("X", "F")

        # Add two policies that ignore energy: the unmodified network, and the fastest one without its energy weight.
        baseline_population = np.outer([0, 1], population[objectives[:, _LATENCY_OBJECTIVE_INDEX].argmin()])
        baseline_population[:, _ENERGY_PARAMETER_INDEX] = 0
        baseline_task_count, baseline_objectives = measure_population(baseline_population, search_seeds)
        population = np.vstack([population, baseline_population])
        objectives = np.vstack([objectives, baseline_objectives])
        yield task_count + baseline_task_count, _extract_front(objectives, population)

    validation_objectives = []
    while True:
        task_count, objectives = measure_population(population, rng.integers(2**63, size=_EPISODE_COUNT).tolist())
        validation_objectives.append(objectives)
        yield task_count, _extract_front(np.mean(validation_objectives, axis=0), population)


def _sample_initial_population(rng: np.random.Generator) -> FloatArray:
    """Return NSGA-II's initial population, with one policy's parameters per row.

    The odd rows are uniformly random within the bounds. In the even rows, the energy parameter is evenly spaced over
    its range, and the other parameters are zero. Row 0 is all zeros, which leaves the network's scores unchanged.
    """
    population = rng.uniform(_LOWER_BOUNDS, _UPPER_BOUNDS, (_POPULATION_SIZE, _PARAMETER_COUNT))
    population[::2] = 0
    population[::2, _ENERGY_PARAMETER_INDEX] = np.linspace(
        _LOWER_BOUNDS[_ENERGY_PARAMETER_INDEX], _UPPER_BOUNDS[_ENERGY_PARAMETER_INDEX], _POPULATION_SIZE // 2
    )
    return population


def _extract_front(objectives: FloatArray, population: FloatArray) -> FloatArray:
    """Return the Pareto front of `population` as rows of (latency, energy, *parameters), fastest first.

    `objectives[i]` holds the measured latency and energy of the policy whose parameters are `population[i]`. The front
    starts at the latency of the fastest policy whose energy weight is zero. Any policy with a lower latency is omitted.
    """
    # The front starts at the fastest policy that ignores energy. A faster one that has an energy weight is omitted,
    # because it may be slow on a rig with other energy costs.
    latencies_s = objectives[:, _LATENCY_OBJECTIVE_INDEX]
    min_latency_s = latencies_s[population[:, _ENERGY_PARAMETER_INDEX] == 0].min()
    unique_points = np.unique(np.hstack([objectives, population])[latencies_s >= min_latency_s], axis=0)
    front_indices = NonDominatedSorting().do(unique_points[:, :_OBJECTIVE_COUNT], only_non_dominated_front=True)
    return np.asarray(unique_points[np.sort(front_indices)])
