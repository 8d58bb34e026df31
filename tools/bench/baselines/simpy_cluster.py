"""An independent SimPy model of the edge cluster under a fixed plan."""

import random
from collections.abc import Iterator
from itertools import accumulate

import simpy

from hwctl.domains.edge import Cluster, Plan


def simulate_cluster(cluster: Cluster, plan: Plan, duration_s: float, seed: int) -> dict[str, list[float]]:
    """Simulate `cluster` for `duration_s`, with steady demand and the forwarding shares of `plan`.

    Return the latencies of the completed tasks, by the id of their origin node.
    """
    env = simpy.Environment()
    rng = random.Random(seed)
    worker_pools = {node.id: simpy.Resource(env, node.workers) for node in cluster.nodes}
    service_rates = {node.id: node.service_rate for node in cluster.nodes}
    delays_s = {
        node_id_pair: link.delay_s for link in cluster.links for node_id_pair in ((link.a, link.b), (link.b, link.a))
    }
    latencies_s: dict[str, list[float]] = {node: [] for node in cluster.ids}
    service_scv = cluster.service_scv

    def run_task(origin_id: str, target_id: str) -> Iterator[simpy.Event]:
        arrival_s = env.now
        if target_id != origin_id:
            yield env.timeout(delays_s[origin_id, target_id])
        with worker_pools[target_id].request() as request:
            yield request
            yield env.timeout(rng.gammavariate(1 / service_scv, service_scv) / service_rates[target_id])
        latencies_s[origin_id].append(env.now - arrival_s)

    def generate_tasks(origin_id: str, arrival_rate: float) -> Iterator[simpy.Event]:
        shares = plan.shares.get(origin_id, {})
        target_ids = [*shares, origin_id]
        cumulative_shares = [*accumulate(shares.values()), 1.0]
        while True:
            yield env.timeout(rng.expovariate(arrival_rate))
            [target_id] = rng.choices(target_ids, cum_weights=cumulative_shares)
            env.process(run_task(origin_id, target_id))

    for node in cluster.nodes:
        if node.arrival_rate:
            env.process(generate_tasks(node.id, node.arrival_rate))
    env.run(duration_s)
    return latencies_s
