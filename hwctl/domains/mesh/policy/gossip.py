"""The gossip protocol that maintains each device's view: its table of the last known states of nearby devices.

In each time slot, a device merges the messages that its neighbours sent in the previous slot, and then broadcasts its
own view. The state of a device `h` hops away is therefore `h` slots old (Liu et al., table 1). The simulator and live
peers run the same kernels.

In every function, `view` is an array of `VIEW_ENTRY` records, and `view_state` is its `VIEW_STATE` record.
`entry_indices` is a work array that maps a device's index to its index in `view`. `begin_slot` fills it in, and
`expire_entries` resets it to `NO_ENTRY`, so that all devices can share one.
"""

import numpy as np

from hwctl.core.jit.arrays import IntArray, RecordArray, make_record_dtype
from hwctl.core.jit.kernel import no_alloc_kernel

VIEW_SIZE = 64
"""The maximum number of entries in a view, which bounds a message's size in a mesh of any size or density."""
MAX_NEIGHBOURS = 32
"""The maximum number of neighbours whose messages a device merges in one slot."""
LOCAL_ENTRY = 0
"""The index of a device's own entry in its view."""
NO_ENTRY = -1
"""The entry index of a device that is not in the view."""
UNUSED = -1
"""The value of `hops` that marks an entry as unused."""
_EXPIRY_SLOTS = 1.5
"""An entry expires when its age exceeds its hop count by more than this many slots."""
_LOAD_DECAY_SLOTS = 3.0
"""The time constant of the moving averages `load` and `inflow`, in slots."""
_RECENT_WORK_DECAY_SLOTS = 5.0
"""The time constant with which `recent_work_s` decays, in slots."""
_CROWDING_LOAD_THRESHOLD = 0.5
_SERVICE_TIME_WINDOW = 50
"""The number of tasks after which `mean_service_s` changes from a cumulative mean to an exponential average."""

_REPORTED_FIELDS = "timestamp_s cpu_hz backlog_s load inflow crowding s_per_byte delay_s"
GOSSIP_RECORD = make_record_dtype("device hops workers", _REPORTED_FIELDS)
"""The record type of one device's state in a gossip message.

`load` is the work that the device creates and `inflow` is the work that it receives, as fractions of its capacity.
`crowding` is the sum of its neighbours' excess loads. `hops`, `s_per_byte` and `delay_s` describe the complete path
from the message's sender to the device.
"""
VIEW_ENTRY = make_record_dtype(
    "device hops workers next_hop_entry",
    f"{_REPORTED_FIELDS} updated_s link_free_s recent_work_s sent_0_s sent_1_s sent_2_s sent_3_s",
)
"""The record type of one device's entry in a view: the fields of `GOSSIP_RECORD`, and local bookkeeping.

`next_hop_entry` is the index of the entry of the first device on the route. `updated_s` is the start of the slot in
which gossip last updated the entry. `link_free_s` is when the link to the device becomes idle. `recent_work_s` is an
exponentially decaying sum of the work assigned to the device, and `sent_N_s` is the work sent to it N slots ago.
"""
VIEW_STATE = make_record_dtype("entry_count task_count", "slot_start_s mean_service_s")
"""The record type of a view's scalar state.

The entries from `entry_count` on have never been used. `mean_service_s` is the mean time that the device's own tasks
would take to run locally, and `task_count` is the number of those tasks.
"""


@no_alloc_kernel
def reset_view(view: RecordArray, view_state: RecordArray, device: int, cpu_hz: float, workers: int) -> None:
    """Reset `view`, a device's table of known devices, so that it holds only the device itself, with no load."""
    view_state.entry_count = 1
    view_state.task_count = 0
    local_entry = view[LOCAL_ENTRY]
    _reset_entry(local_entry, device)
    local_entry.hops = 0
    local_entry.cpu_hz = cpu_hz
    local_entry.workers = workers
    local_entry.load = 0
    local_entry.inflow = 0
    local_entry.crowding = 0


@no_alloc_kernel
def begin_slot(view: RecordArray, view_state: RecordArray, entry_indices: IntArray, now_s: float) -> None:
    """Prepare a device's table of known devices, `view`, for a new round of gossip.

    This decays the moving averages of load, and shifts each entry's history of sent work by one round. It also fills
    `entry_indices`, which maps a device's index to its index in `view`.
    """
    view_state.slot_start_s = now_s
    view[LOCAL_ENTRY].load *= np.exp(-1 / _LOAD_DECAY_SLOTS)
    view[LOCAL_ENTRY].inflow *= np.exp(-1 / _LOAD_DECAY_SLOTS)
    for entry_index in range(view_state.entry_count):
        entry = view[entry_index]
        if entry.hops != UNUSED:
            entry_indices[entry.device] = entry_index
            entry.recent_work_s *= np.exp(-1 / _RECENT_WORK_DECAY_SLOTS)
            entry.sent_3_s = entry.sent_2_s
            entry.sent_2_s = entry.sent_1_s
            entry.sent_1_s = entry.sent_0_s
            entry.sent_0_s = 0


@no_alloc_kernel
def merge_gossip(
    view: RecordArray,
    view_state: RecordArray,
    entry_indices: IntArray,
    message: RecordArray,
    link_s_per_byte: float,
    link_delay_s: float,
    slot_s: float,
) -> None:
    """Update a device's table of known devices, `view`, from one neighbour's gossip message.

    An unknown device is added if `view` has room. If `view` is full, an unknown sender evicts a device that is more
    than one hop away. If there is no such device, the message is ignored.

    A record of the message replaces a known peer's entry in any of these cases:

    - The record's path has fewer hops.
    - The record is newer by more than `slot_s / 2`.
    - The hop counts are equal, and the record's path has a lower `s_per_byte`.
    - The hop counts are equal, and the entry has not been updated in this round.

    Args:
        view: The receiving device's table of known devices, as `VIEW_ENTRY` records.
        view_state: The `VIEW_STATE` record of `view`, which holds its entry count and other scalar state.
        entry_indices: The array that maps a device's index to its index in `view`. `begin_slot` fills it.
        message: `GOSSIP_RECORD` records, of which the first is the neighbour's own state.
        link_s_per_byte: The time to transmit one byte over the link to the neighbour, in seconds.
        link_delay_s: The fixed delay of the link to the neighbour, in seconds.
        slot_s: The time between two rounds of gossip, in seconds.
    """
    sender_entry_index = NO_ENTRY
    for record in message:
        entry_index = entry_indices[record.device]
        hop_count = record.hops + 1
        path_s_per_byte = record.s_per_byte + link_s_per_byte
        if entry_index == NO_ENTRY:
            entry_index = _allocate_entry(view, view_state, entry_indices, hop_count)
            if entry_index != NO_ENTRY:
                entry_indices[record.device] = entry_index
                _reset_entry(view[entry_index], record.device)
        if hop_count == 1:
            sender_entry_index = entry_index
        if entry_index == NO_ENTRY or entry_index == LOCAL_ENTRY or sender_entry_index == NO_ENTRY:  # noqa: SIM109
            continue
        entry = view[entry_index]
        wins_tie = hop_count == entry.hops and (
            entry.updated_s < view_state.slot_start_s or path_s_per_byte < entry.s_per_byte
        )
        if hop_count < entry.hops or wins_tie or record.timestamp_s > entry.timestamp_s + slot_s / 2:
            _copy_device_state(record, entry)
            entry.hops = hop_count
            entry.next_hop_entry = sender_entry_index
            entry.updated_s = view_state.slot_start_s
            entry.s_per_byte = path_s_per_byte
            entry.delay_s = record.delay_s + link_delay_s


@no_alloc_kernel
def expire_entries(view: RecordArray, view_state: RecordArray, entry_indices: IntArray, slot_s: float) -> None:
    """Remove stale devices from `view`, a device's table of known devices. Call this after merging a round's gossip.

    An entry is stale if its age exceeds `(entry.hops + _EXPIRY_SLOTS) * slot_s`. This function also updates the
    `timestamp_s` and `crowding` of the device's own entry, and clears `entry_indices`.

    Args:
        view: The device's table of known devices, as `VIEW_ENTRY` records.
        view_state: The `VIEW_STATE` record of `view`, which holds its entry count and other scalar state.
        entry_indices: The array that maps a device's index to its index in `view`. `begin_slot` fills it.
        slot_s: The time between two rounds of gossip, in seconds.
    """
    local_entry = view[LOCAL_ENTRY]
    local_entry.timestamp_s = view_state.slot_start_s
    local_entry.crowding = 0
    for entry in view[: view_state.entry_count]:
        if entry.hops != UNUSED:
            entry_indices[entry.device] = NO_ENTRY
            age_s = view_state.slot_start_s - entry.timestamp_s
            if age_s > (entry.hops + _EXPIRY_SLOTS) * slot_s:
                entry.hops = UNUSED
            elif entry.hops == 1:
                local_entry.crowding += max(entry.load - _CROWDING_LOAD_THRESHOLD, 0)


@no_alloc_kernel
def build_gossip(
    view: RecordArray, view_state: RecordArray, max_hops: int, backlog_s: float, message: RecordArray
) -> int:
    """Fill `message` with the gossip that a device broadcasts, and store `backlog_s` in the device's own entry.

    The message holds the device's own state, then that of each reachable peer fewer than `max_hops` hops away.

    Args:
        view: The device's table of known devices, as `VIEW_ENTRY` records.
        view_state: The `VIEW_STATE` record of `view`, which holds its entry count and other scalar state.
        max_hops: The maximum number of links over which a device's state is propagated.
        backlog_s: The remaining service time of the device's tasks, in seconds, divided by its number of workers.
        message: The output, an array of `GOSSIP_RECORD` records that is as long as `view`.

    Returns:
        The number of records written.
    """
    view[LOCAL_ENTRY].backlog_s = backlog_s
    record_count = 0
    for entry in view[: view_state.entry_count]:
        if entry.hops < max_hops and has_route(view, entry):
            record = message[record_count]
            _copy_device_state(entry, record)
            record.device = entry.device
            record.hops = entry.hops
            record.s_per_byte = entry.s_per_byte
            record.delay_s = entry.delay_s
            record_count += 1
    return record_count


@no_alloc_kernel
def has_route(view: RecordArray, entry: RecordArray) -> bool:
    """Return whether the device that keeps the table `view` can reach the device that `entry` describes.

    A device can always reach itself. It can reach a peer if `entry` is in use and its next hop is a direct neighbour.
    """
    return bool(entry.hops == 0 or (entry.hops > 0 and view[entry.next_hop_entry].hops == 1))


@no_alloc_kernel
def find_entry(view: RecordArray, entry_count: int, device: int) -> int:
    """Return the index of the device's entry in `view`, or `NO_ENTRY` if the device is unknown or unreachable."""
    for entry_index in range(entry_count):
        if view[entry_index].device == device and has_route(view, view[entry_index]):
            return entry_index
    return NO_ENTRY


@no_alloc_kernel
def remove_device(view: RecordArray, entry_count: int, device: int) -> None:
    """Remove the peer `device` from `view`, together with every device whose route has that peer as its first hop."""
    for entry_index in range(LOCAL_ENTRY + 1, entry_count):
        if view[entry_index].device == device:
            for entry in view[LOCAL_ENTRY + 1 : entry_count]:
                if entry.next_hop_entry == entry_index:
                    entry.hops = UNUSED
            view[entry_index].hops = UNUSED


@no_alloc_kernel
def record_local_task(view: RecordArray, view_state: RecordArray, slot_s: float, cycles: float) -> None:
    """Add a task that this device created to its moving averages, `load` and `mean_service_s`.

    Args:
        view: The device's table of known devices, as `VIEW_ENTRY` records.
        view_state: The `VIEW_STATE` record of `view`, which holds its entry count and other scalar state.
        slot_s: The time between two rounds of gossip, in seconds.
        cycles: The CPU cycles that the task needs.
    """
    local_entry = view[LOCAL_ENTRY]
    service_s = max(cycles / local_entry.cpu_hz, 1e-9)
    local_entry.load += service_s / (local_entry.workers * _LOAD_DECAY_SLOTS * slot_s)
    view_state.task_count += 1
    window_size = min(view_state.task_count, _SERVICE_TIME_WINDOW)
    view_state.mean_service_s += (service_s - view_state.mean_service_s) / window_size


@no_alloc_kernel
def record_remote_task(view: RecordArray, slot_s: float, cycles: float) -> None:
    """Add a task received from another device to this device's `inflow`, the moving average of received work."""
    local_entry = view[LOCAL_ENTRY]
    local_entry.inflow += cycles / (local_entry.cpu_hz * local_entry.workers * _LOAD_DECAY_SLOTS * slot_s)


@no_alloc_kernel
def record_assignment(view: RecordArray, entry_index: int, cycles: float) -> None:
    """Add a newly assigned task's work to `view[entry_index]`, the entry of the device that will run the task.

    The work is always added to `recent_work_s`. For a peer, it is also added to `sent_0_s`, so that later decisions
    account for it before the peer reports it by gossip.
    """
    entry = view[entry_index]
    work_s = cycles / (entry.cpu_hz * entry.workers)
    entry.recent_work_s += work_s
    if entry_index != LOCAL_ENTRY:
        entry.sent_0_s += work_s


@no_alloc_kernel
def sum_unreported_work_s(entry: RecordArray) -> float:
    """Return the work sent to a peer so recently that the peer's reported backlog does not include it yet.

    `entry` is the peer's entry in the sender's view. The result is in seconds per worker of the peer.
    """
    work_s = entry.sent_0_s + entry.sent_1_s
    work_s += entry.sent_2_s if entry.hops > 1 else 0.0
    work_s += entry.sent_3_s if entry.hops > 2 else 0.0
    return float(work_s)


@no_alloc_kernel
def reserve_link(view: RecordArray, entry_index: int, airtime_s: float, now_s: float) -> float:
    """Append a transmission to the FIFO queue of the link to a neighbour.

    Args:
        view: The sending device's table of known devices, as `VIEW_ENTRY` records.
        entry_index: The neighbour's index in `view`.
        airtime_s: The time for which the transmission occupies the link, in seconds.
        now_s: The current time in seconds, which is the earliest time at which the transmission can start.

    Returns:
        The time in seconds at which the transmission ends, after any earlier transmissions on the link.
    """
    entry = view[entry_index]
    entry.link_free_s = max(entry.link_free_s, now_s) + airtime_s
    return float(entry.link_free_s)


@no_alloc_kernel
def _allocate_entry(view: RecordArray, view_state: RecordArray, entry_indices: IntArray, hop_count: int) -> int:
    """Allocate an entry of `view` for a newly discovered device that is `hop_count` hops away.

    If `view` is full, only a direct neighbour (`hop_count == 1`) can get an entry. It evicts the first device that is
    more than one hop away.

    Returns:
        The index of the entry, or `NO_ENTRY` if there is no room.
    """
    for entry_index in range(view_state.entry_count):
        if view[entry_index].hops == UNUSED:
            return entry_index
    if view_state.entry_count < len(view):
        view_state.entry_count += 1
        return int(view_state.entry_count - 1)
    if hop_count == 1:
        # In a full view, a neighbour evicts a more distant device.
        for entry_index in range(len(view)):
            if view[entry_index].hops > 1:
                entry_indices[view[entry_index].device] = NO_ENTRY
                return entry_index
    return NO_ENTRY


@no_alloc_kernel
def _reset_entry(entry: RecordArray, device_index: int) -> None:
    entry.device = device_index
    entry.hops = VIEW_SIZE  # This exceeds any real hop count, so the first record for the device replaces it.
    entry.next_hop_entry = LOCAL_ENTRY
    entry.link_free_s = 0
    entry.recent_work_s = 0
    entry.s_per_byte = 0
    entry.delay_s = 0
    entry.sent_0_s = entry.sent_1_s = entry.sent_2_s = entry.sent_3_s = 0


@no_alloc_kernel
def _copy_device_state(source_record: RecordArray, target_record: RecordArray) -> None:
    """Copy a device's timestamp, speed, worker count, backlog and loads. The routing fields are not copied."""
    target_record.timestamp_s = source_record.timestamp_s
    target_record.cpu_hz = source_record.cpu_hz
    target_record.workers = source_record.workers
    target_record.backlog_s = source_record.backlog_s
    target_record.load = source_record.load
    target_record.inflow = source_record.inflow
    target_record.crowding = source_record.crowding
