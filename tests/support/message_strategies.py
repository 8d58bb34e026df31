"""Hypothesis strategies for well-typed requests with arbitrary content, and for slightly malformed frames."""

from hypothesis import strategies as st

from hwctl.backends.net.protocol import messages

integers = st.integers(-(2**63), 2**64 - 1) | st.integers(-2, 4)
names = st.sampled_from(["echo", "a", "b", "emulated", ""]) | st.text()
scalars = st.none() | st.booleans() | integers | st.floats() | names | st.binary()
values = st.recursive(scalars, st.lists, max_leaves=6)
payloads = st.binary() | values.map(messages.encode)
requests = st.one_of(
    st.builds(messages.Task, integers, names, payloads, integers, st.booleans(), names, integers),
    st.builds(messages.Ping, st.none() | st.floats()),
    st.builds(messages.Cancel, integers),
    st.builds(messages.Gossip, payloads),
    st.builds(messages.Probe, integers, payloads),
    st.builds(messages.Command, integers, payloads),
)
malformed_requests = st.tuples(st.sampled_from(["Task", "Ping", "Result", "Command"]), values, values, values)
sequence_numbers = st.integers(0, 1)
batches = st.lists(requests, max_size=4) | st.lists(malformed_requests, max_size=2)
frames = st.tuples(sequence_numbers, batches).map(messages.encode)
