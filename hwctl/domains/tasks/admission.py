"""The admission rule for task queues. Daemons call it as plain Python, and simulators compile it as a kernel."""


def can_admit_task(queued_count: int, capacity: float, max_wait_s: float) -> bool:
    """Return whether a node may accept another task.

    It may if it can serve its `queued_count` waiting tasks within `max_wait_s` seconds. `capacity` is the node's total
    service rate, in tasks per second.
    """
    return queued_count <= capacity * max_wait_s
