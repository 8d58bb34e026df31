"""The features of each device that could run a task (a candidate). The simulator and live peers share this code."""

import numpy as np

from hwctl.core.jit.arrays import FeatureArray, IntArray, RecordArray
from hwctl.core.jit.kernel import no_alloc_kernel
from hwctl.domains.mesh.policy import gossip
from hwctl.domains.mesh.policy.gossip import LOCAL_ENTRY
from hwctl.domains.mesh.simulation import radio

STATE_FEATURES = ("own_backlog", "own_load", "work", "phase", "slot", "peers")
"""The scaled features of the deciding device and the task, which are the same for all candidates."""
CANDIDATE_FEATURES = (
    *("finish", "queue", "backlog", "unseen", "habit", "transfer", "link_wait"),
    *("slowness", "capacity", "load", "inflow", "crowding", "remote", "relayed"),
    *("behind", "behind_ratio"),
)
"""The scaled features that differ between candidates."""
SCALED_FEATURES = STATE_FEATURES + CANDIDATE_FEATURES
"""The features that learners see. They are dimensionless, and lie between -4 and 4."""
RAW_FEATURES = ("finish_s", "backlog_s", "unseen_s", "transfer_s", "energy_j", "energy_ratio", "hops")
"""The features in physical units, for hand-written policies."""
PRIVILEGED_FEATURE = "true_finish_s"
"""The finish time from the true state of all queues and all tasks in transit. Only the simulator computes it."""
FEATURES = (*SCALED_FEATURES, *RAW_FEATURES, PRIVILEGED_FEATURE)
"""The names of the columns of a feature row. Policies and checkpoints depend on these names and their order."""
STATE_FEATURE_COUNT = len(STATE_FEATURES)
SCALED_FEATURE_COUNT = len(SCALED_FEATURES)

# The column of each feature. docs/mesh.md defines them.
OWN_BACKLOG = FEATURES.index("own_backlog")
OWN_LOAD = FEATURES.index("own_load")
TASK_WORK = FEATURES.index("work")
SLOT_PHASE = FEATURES.index("phase")
SLOT_LENGTH = FEATURES.index("slot")
PEER_COUNT = FEATURES.index("peers")
FINISH = FEATURES.index("finish")
QUEUE = FEATURES.index("queue")
BACKLOG = FEATURES.index("backlog")
UNREPORTED_WORK = FEATURES.index("unseen")
RECENT_WORK = FEATURES.index("habit")
TRANSFER = FEATURES.index("transfer")
LINK_WAIT = FEATURES.index("link_wait")
SLOWNESS = FEATURES.index("slowness")
CAPACITY = FEATURES.index("capacity")
LOAD = FEATURES.index("load")
INFLOW = FEATURES.index("inflow")
CROWDING = FEATURES.index("crowding")
IS_REMOTE = FEATURES.index("remote")
IS_RELAYED = FEATURES.index("relayed")
FINISH_LAG = FEATURES.index("behind")
FINISH_LAG_RATIO = FEATURES.index("behind_ratio")
FINISH_S = FEATURES.index("finish_s")
BACKLOG_S = FEATURES.index("backlog_s")
UNREPORTED_WORK_S = FEATURES.index("unseen_s")
TRANSFER_S = FEATURES.index("transfer_s")
ENERGY_J = FEATURES.index("energy_j")
ENERGY_RATIO = FEATURES.index("energy_ratio")
HOPS = FEATURES.index("hops")
TRUE_FINISH_S = FEATURES.index(PRIVILEGED_FEATURE)

_MAX_ENERGY_RATIO = 1e3


@no_alloc_kernel
def compute_features(
    view: RecordArray,
    view_state: RecordArray,
    parameters: RecordArray,
    candidate_entries: IntArray,
    rows: FeatureArray,
    include_scaled: bool,
    local_backlog_s: float,
    cycles: float,
    size_bytes: float,
    now_s: float,
) -> None:
    """Fill `rows` with a feature vector for each candidate, which is a device that could run the task.

    The `PRIVILEGED_FEATURE` column is not written, because only the simulator can compute it.

    Args:
        view: The deciding device's table of known devices, as `VIEW_ENTRY` records.
        view_state: The `VIEW_STATE` record of `view`, which holds its entry count and other scalar state.
        parameters: The mesh's gossip and energy settings, from `radio.pack_parameters`.
        candidate_entries: The index in `view` of each candidate.
        rows: The output, with a row per candidate and a column for each of `FEATURES`.
        include_scaled: Whether to write the `SCALED_FEATURES` as well as the `RAW_FEATURES`.
        local_backlog_s: The remaining service time of the deciding device's tasks, in seconds, divided by its number of
            workers.
        cycles: The CPU cycles that the task needs.
        size_bytes: The number of bytes to transmit if the task runs on another device.
        now_s: The current time in seconds, on the same clock as the timestamps in `view`.
    """
    local_entry = view[LOCAL_ENTRY]
    slot_s = parameters[0].slot_s
    radio_w = parameters[0].radio_w
    time_scale_s = view_state.mean_service_s
    local_energy_j = radio.compute_cpu_energy_j(parameters, local_entry.cpu_hz, cycles)
    scaled_own_backlog = squash_value(local_backlog_s, time_scale_s)
    scaled_own_load = squash_value(local_entry.load, 0.5)
    scaled_task_work = squash_value(cycles / local_entry.cpu_hz, time_scale_s)
    slot_phase = min((now_s - view_state.slot_start_s) / slot_s, 1.0)
    scaled_slot_length = squash_value(slot_s, time_scale_s)
    scaled_candidate_count = squash_value(len(candidate_entries), 8.0)

    earliest_finish_s = np.inf
    for candidate_index, entry_index in enumerate(candidate_entries):
        entry = view[entry_index]
        is_remote = entry_index != LOCAL_ENTRY
        reported_backlog_s = entry.backlog_s if is_remote else local_backlog_s
        queue_wait_s = max(entry.timestamp_s + reported_backlog_s - now_s, 0.0) if is_remote else local_backlog_s
        link_wait_s = max(view[entry.next_hop_entry].link_free_s - now_s, 0.0)
        airtime_s = size_bytes * entry.s_per_byte
        unreported_work_s = gossip.sum_unreported_work_s(entry)
        transfer_s = airtime_s + entry.delay_s
        finish_s = max(link_wait_s + transfer_s, queue_wait_s) + unreported_work_s + cycles / entry.cpu_hz
        energy_j = radio.compute_cpu_energy_j(parameters, entry.cpu_hz, cycles) + radio_w * airtime_s
        earliest_finish_s = min(earliest_finish_s, finish_s)

        feature_row = rows[candidate_index]
        feature_row[FINISH_S] = finish_s
        feature_row[BACKLOG_S] = reported_backlog_s
        feature_row[UNREPORTED_WORK_S] = unreported_work_s
        feature_row[TRANSFER_S] = transfer_s
        feature_row[ENERGY_J] = energy_j
        feature_row[ENERGY_RATIO] = min(energy_j / local_energy_j, _MAX_ENERGY_RATIO) if local_energy_j > 0 else 1.0
        feature_row[HOPS] = entry.hops
        if include_scaled:
            feature_row[OWN_BACKLOG] = scaled_own_backlog
            feature_row[OWN_LOAD] = scaled_own_load
            feature_row[TASK_WORK] = scaled_task_work
            feature_row[SLOT_PHASE] = slot_phase
            feature_row[SLOT_LENGTH] = scaled_slot_length
            feature_row[PEER_COUNT] = scaled_candidate_count
            feature_row[FINISH] = squash_value(finish_s, time_scale_s)
            feature_row[QUEUE] = squash_value(queue_wait_s, time_scale_s)
            feature_row[BACKLOG] = squash_value(reported_backlog_s, time_scale_s)
            feature_row[UNREPORTED_WORK] = squash_value(unreported_work_s, time_scale_s)
            feature_row[RECENT_WORK] = squash_value(entry.recent_work_s, time_scale_s)
            feature_row[TRANSFER] = squash_value(transfer_s, time_scale_s / 2)
            feature_row[LINK_WAIT] = squash_value(link_wait_s, time_scale_s / 2)
            feature_row[SLOWNESS] = _compute_relative_difference(local_entry.cpu_hz, entry.cpu_hz)
            feature_row[CAPACITY] = _compute_relative_difference(
                entry.cpu_hz * entry.workers, local_entry.cpu_hz * local_entry.workers
            )
            feature_row[LOAD] = squash_value(entry.load, 0.5)
            feature_row[INFLOW] = squash_value(entry.inflow, 0.5)
            feature_row[CROWDING] = squash_value(entry.crowding, 1.0)
            feature_row[IS_REMOTE] = 1.0 if is_remote else 0.0
            feature_row[IS_RELAYED] = 1.0 if entry.hops > 1 else 0.0

    if include_scaled:
        # These two still distinguish candidates when all queues are so long that the other features have saturated.
        for feature_row in rows[: len(candidate_entries)]:
            finish_lag_s = max(feature_row[FINISH_S] - earliest_finish_s, 0.0)
            feature_row[FINISH_LAG] = squash_value(finish_lag_s, time_scale_s / 2)
            feature_row[FINISH_LAG_RATIO] = squash_value(finish_lag_s, earliest_finish_s / 4 + 1e-30)


@no_alloc_kernel
def _compute_relative_difference(first_value: float, second_value: float) -> float:
    """Return `4 * (first - second) / (first + second)`, which lies between -4 and 4 for positive inputs."""
    return 4 * (first_value - second_value) / (first_value + second_value)


@no_alloc_kernel
def squash_value(value: float, scale: float) -> float:
    """Return `4 * value / (value + 4 * scale)`, which is about `value / scale` near 0 and never exceeds 4."""
    return 4 * value / (value + 4 * scale)


@no_alloc_kernel
def select_candidates(
    view: RecordArray,
    view_state: RecordArray,
    max_hops: int,
    sample_size: int,
    rng: np.random.Generator,
    candidate_entries: IntArray,
) -> int:
    """Write the devices that could run a task to `candidate_entries`.

    These are the task's own device and its reachable peers within `max_hops`, or a random sample of them.

    Args:
        view: The deciding device's table of known devices, as `VIEW_ENTRY` records.
        view_state: The `VIEW_STATE` record of `view`, which holds its entry count and other scalar state.
        max_hops: The maximum number of links between the deciding device and a candidate.
        sample_size: The number of candidates to sample without replacement, or 0 for all.
        rng: The generator for the sample.
        candidate_entries: The output, which receives the index in `view` of each candidate.

    Returns:
        The number of candidates.
    """
    reachable_count = 0
    for entry_index in range(view_state.entry_count):
        if view[entry_index].hops <= max_hops and gossip.has_route(view, view[entry_index]):
            candidate_entries[reachable_count] = entry_index
            reachable_count += 1
    if sample_size == 0 or sample_size >= reachable_count:
        return reachable_count
    # A partial Fisher-Yates shuffle moves the sample to the front.
    for sample_index in range(sample_size):
        swap_index = sample_index + int(rng.random() * (reachable_count - sample_index))
        candidate_entries[sample_index], candidate_entries[swap_index] = (
            candidate_entries[swap_index],
            candidate_entries[sample_index],
        )
    return sample_size
