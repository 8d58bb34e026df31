"""The arrays that a checkpoint of a `Scorer` must have, described without torch."""

from typing import NamedTuple

from hwctl.core.training.array_specs import ArraySpec, AxisLength, Dimension

VALUE_WIDTH = 64
"""The number of units in each hidden layer of the value network."""


class FeatureCounts(NamedTuple):
    """The numbers of feature columns in a problem's `Choices`."""

    state: AxisLength
    """The number of columns of `states`, or of the encoded states if the network encodes them."""
    candidate: int
    """The number of columns of `candidates`."""
    critic: int = 0
    """The number of columns of `critic_features`."""


def build_scorer_specs(feature_counts: FeatureCounts, key_prefix: str = "") -> dict[str, ArraySpec]:
    """Return the expected shape of each array in a `Scorer` checkpoint. The scoring MLP may have any layer width.

    Args:
        feature_counts: The numbers of feature columns in the problem's `Choices`, which set the input layers' shapes.
        key_prefix: The prefix of the network's keys in the checkpoint.

    Returns:
        The specification of each array, by key.
    """
    layer_width = Dimension("layer width")
    shapes: dict[str, tuple[AxisLength, ...]] = {
        "state.bias": (layer_width,),
        "state.weight": (layer_width, feature_counts.state),
        "candidate.weight": (layer_width, feature_counts.candidate),
        "hidden.weight": (layer_width, layer_width),
        "hidden.bias": (layer_width,),
        "score.weight": (1, layer_width),
        "value.0.weight": (VALUE_WIDTH, feature_counts.state + feature_counts.critic),
        "value.0.bias": (VALUE_WIDTH,),
        "value.2.weight": (VALUE_WIDTH, VALUE_WIDTH),
        "value.2.bias": (VALUE_WIDTH,),
        "value.4.weight": (1, VALUE_WIDTH),
        "value.4.bias": (1,),
    }
    return {key_prefix + array_name: ArraySpec(shape) for array_name, shape in shapes.items()}
