"""The column indices of the candidate and state features that the kernels in `features` write.

Trained weights depend on this order, so changing it requires a new checkpoint format. Most features are also shifted,
scaled or log-transformed to the order of 1.
"""

# Candidate features, one row for each offer. The row of the wait candidate is all zeros.
IS_OFFER = 0
TASK_PRIORITY = 1
ALLOCATED_QUBITS = 2
TASK_DURATION = 3
VALUE_DENSITY = 4
"""The task's priority per allocated qubit-second."""
DEADLINE_SLACK = 5
"""The time between the predicted end and the deadline."""
IS_EXCLUSIVE = 6
HAS_GATE_ERROR_LIMIT = 7
COMPATIBLE_NODE_FRACTION = 8
INVERSE_OFFER_COUNT = 9
"""The reciprocal of the number of offers for the same task."""
NODE_QUBITS = 10
NODE_GATE_ERROR = 11
"""The node's gate error relative to the fleet's mean."""
NODE_SPEED = 12
IS_NODE_IDLE = 13
LEFTOVER_REGION_SIZE = 14
"""The size of the node's largest free region, minus the allocated qubits."""
LEFTOVER_FREE_FRACTION = 15
HAS_LEFTOVER_PAIR = 16
"""Whether at least two qubits of the node's largest free region would remain."""
NODE_DRAIN_TIME = 17
"""The time until all running tasks of the node end."""
ADDED_DRAIN_TIME = 18
NODE_BACKLOG = 19
"""The node's remaining qubit-seconds per qubit."""
PREDICTED_FIDELITY = 20
HOP_COUNT = 21
DISPLACED_PRIORITY = 22
"""The priority of other tasks whose offer on this node would be blocked until it is too late for their deadline."""
DELAYED_PRIORITY = 23
"""The priority of tasks without an offer that could otherwise use this node before it is too late."""
CANDIDATE_FEATURE_COUNT = 24

# State features, one row for each episode. First come two groups of four columns, for the nodes whose gate error is at
# least the fleet's mean and for the other nodes.
HIGH_ERROR_GROUP = 0
LOW_ERROR_GROUP = 4
FREE_QUBITS_OFFSET = 0
LARGEST_REGION_OFFSET = 1
IDLE_NODES_OFFSET = 2
BACKLOG_OFFSET = 3

NEXT_TASK_END = 8
"""The time until the first running task ends."""

# Two groups of two columns, for the tasks in the window that have an offer and for those that have none.
OFFERED_TASK_GROUP = 9
BLOCKED_TASK_GROUP = 11
PRIORITY_OFFSET = 0
URGENT_PRIORITY_OFFSET = 1

WINDOW_QUBIT_SECONDS = 13
"""The qubit-seconds of the tasks in the window, per qubit of the fleet."""
BLOCKED_ERROR_LIMITED_PRIORITY = 14
"""The priority of the tasks that have a gate error limit and no offer."""
MAX_VALUE_DENSITY = 15
ARRIVAL_RATE = 16
PENDING_PER_NODE = 17
STATE_FEATURE_COUNT = 18
