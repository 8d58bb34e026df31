import numpy as np

import hwctl
from hwctl.agents.edge.learned.tdb_ec import TdbEc
from hwctl.domains.edge.training.random_clusters import build_cluster_model
from tests.support.edge_training import load_default_agent, make_flow_state
from tools.bench.edge_clusters import generate_cluster


def test_flow_bounds_constrain_moves_and_cover_solver_flows():
    coverage_flags = []
    for seed in range(300, 306):
        cluster = generate_cluster(15, seed)
        flow_state = make_flow_state(cluster)
        agent = load_default_agent(TdbEc, cluster)
        for _ in agent.iter_rounds(flow_state, build_cluster_model(cluster).rates):
            pass
        link_routes = flow_state.routes[flow_state.routes["source"] != flow_state.routes["target"]]
        net_flows = link_routes["flow"] - flow_state.routes["flow"][link_routes["reverse"]]
        assert (net_flows <= link_routes["max_net_flow"] + 1e-6).mean() > 0.95

        solver_report = hwctl.plan_edge(cluster.nodes, cluster.links)
        solver_flows = {(flow.source, flow.target): flow.rate for flow in solver_report.flows}
        for link_route in link_routes:
            source_id = cluster.ids[link_route["source"]]
            target_id = cluster.ids[link_route["target"]]
            solver_net_flow = solver_flows.get((source_id, target_id), 0) - solver_flows.get((target_id, source_id), 0)
            coverage_flags.append(solver_net_flow <= link_route["max_net_flow"])
    assert 0.88 < np.mean(coverage_flags) < 0.995
