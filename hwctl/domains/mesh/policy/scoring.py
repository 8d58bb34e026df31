"""Validation and compilation of policies, and the kernels that score candidates in the simulator and in live peers."""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from hwctl.core.errors import ActionError, format_suggestion
from hwctl.core.jit.arrays import FeatureArray, IntArray, RecordArray, make_record_dtype
from hwctl.core.jit.kernel import no_alloc_kernel
from hwctl.core.support import codec
from hwctl.domains.mesh.policy.features import FEATURES, PRIVILEGED_FEATURE, SCALED_FEATURE_COUNT, SCALED_FEATURES
from hwctl.domains.mesh.types import Perceptron, Policy, Table

# The values of `CompiledPolicy.feature_set`. `ALL_FEATURES` includes the privileged feature.
RAW_FEATURES_ONLY, RAW_AND_SCALED_FEATURES, ALL_FEATURES = range(3)

ACTIVATIONS_SHAPE = (2, 256)
"""The shape of the work array of `choose_candidate`: a row for each hidden layer, at the maximum layer width."""

_LINEAR_TERM = make_record_dtype("column", "weight")
# The columns of an array of cuts.
_CUT_FEATURE, _CUT_THRESHOLD = range(2)
_FLOAT32_BYTES = 4


class CompiledPolicy(NamedTuple):
    """A `Policy` converted to arrays and numbers, so that Numba-compiled code can evaluate it."""

    linear_terms: RecordArray
    """A record of a feature's column and its weight, for each of `Policy.weights`."""
    mlp_weights: FeatureArray
    """The rows of `Perceptron.weights`. The array is empty if the policy has no perceptron."""
    table_cuts: FeatureArray
    """The table's bin boundaries, from `compile_cuts`."""
    table_values: FeatureArray
    """The table's score for each cell. A policy without a table has one cell, of value 0."""
    noise: float
    """The scale of the Gumbel noise that is added to each candidate's score."""
    max_hops: int
    """The maximum number of links between the deciding device and a candidate."""
    sample_size: int
    """The number of candidates to sample, or 0 for all."""
    feature_set: int
    """The features that the policy reads: `RAW_FEATURES_ONLY`, `RAW_AND_SCALED_FEATURES` or `ALL_FEATURES`."""


def validate_policy(policy: object) -> Policy:
    """Check the types and ranges of a policy's fields.

    Args:
        policy: The action that an agent returned.

    Returns:
        An equal policy that holds only built-in types, not NumPy ones.

    Raises:
        ActionError: If `policy` is not a `Policy`, or if a field has an invalid type or value.
    """
    if not isinstance(policy, Policy):
        raise ActionError(f"a mesh action is a Policy, or None; got {str(policy)[:80]}")
    try:
        return msgspec.json.decode(codec.encode(policy), type=Policy)
    except (msgspec.DecodeError, TypeError) as error:
        raise ActionError(f"the policy is not well formed: {error}") from None


def compile_policy(policy: Policy) -> CompiledPolicy:
    """Convert a policy to the arrays that `choose_candidate` reads.

    Args:
        policy: The policy to convert.

    Returns:
        The compiled policy.

    Raises:
        ActionError: If the policy names an unknown feature, if its table or perceptron has the wrong size, or if a
            weight of its perceptron is not finite.
    """
    linear_terms = [
        (_get_feature_column(feature_name, FEATURES), weight) for feature_name, weight in policy.weights.items()
    ]
    table = policy.table or Table({}, [0.0])
    cell_count = count_cells(table.cuts)
    if len(table.values) != cell_count:
        raise ActionError(f"the policy's table has {len(table.values):,} values for {cell_count:,} cells")
    if PRIVILEGED_FEATURE in policy.weights:
        feature_set = ALL_FEATURES
    elif policy.perceptron or policy.table or policy.weights.keys() & set(SCALED_FEATURES):
        feature_set = RAW_AND_SCALED_FEATURES
    else:
        feature_set = RAW_FEATURES_ONLY
    return CompiledPolicy(
        linear_terms=np.array(linear_terms, _LINEAR_TERM),
        mlp_weights=_decode_mlp_weights(policy.perceptron),
        table_cuts=compile_cuts(table.cuts),
        table_values=np.array(table.values, np.float32),
        noise=float(policy.noise),
        max_hops=policy.max_hops,
        sample_size=policy.sample,
        feature_set=feature_set,
    )


def count_cells(cuts: dict[str, list[float]]) -> int:
    """Return the number of cells in a lookup table. `cuts` maps each feature to its bin boundaries."""
    return math.prod(len(thresholds) + 1 for thresholds in cuts.values())


def compile_cuts(cuts: dict[str, list[float]]) -> FeatureArray:
    """Convert a lookup table's bin boundaries to an array of (feature column, threshold) rows, grouped by feature."""
    cut_rows = [
        (_get_feature_column(feature_name, SCALED_FEATURES), threshold)
        for feature_name, thresholds in cuts.items()
        for threshold in thresholds
    ]
    return np.array(cut_rows, np.float32).reshape(-1, 2)


def _get_feature_column(feature_name: str, allowed_features: tuple[str, ...]) -> int:
    if feature_name not in allowed_features:
        suggestion = format_suggestion(feature_name[:80], allowed_features)
        raise ActionError(f'the policy names the unknown feature "{feature_name[:80]}"; {suggestion}')
    return allowed_features.index(feature_name)


def _decode_mlp_weights(perceptron: Perceptron | None) -> FeatureArray:
    if perceptron is None:
        return np.zeros((0, 0), np.float32)
    row_count = SCALED_FEATURE_COUNT + perceptron.width + 3  # The last term is two bias rows and the output row.
    expected_bytes = _FLOAT32_BYTES * row_count * perceptron.width
    if len(perceptron.weights) != expected_bytes:
        raise ActionError(f"the policy's perceptron has {len(perceptron.weights):,} bytes; expected {expected_bytes:,}")
    weights = np.frombuffer(perceptron.weights, "<f4").astype(np.float32).reshape(row_count, perceptron.width)
    if not np.isfinite(weights).all():
        raise ActionError("the policy's perceptron has weights that are not finite")
    return weights


@no_alloc_kernel
def choose_candidate(
    policy: CompiledPolicy, rows: FeatureArray, activations: FeatureArray, rng: np.random.Generator
) -> int:
    """Score each device that could run a task (a candidate) with `policy`, and choose the highest score.

    Args:
        policy: The scoring function.
        rows: A row of `FEATURES` for each candidate.
        activations: A scratch array of shape `ACTIVATIONS_SHAPE`, for the outputs of the perceptron's hidden layers.
        rng: The random generator for the Gumbel noise that is added to each score if `policy.noise` is not 0.

    Returns:
        The index of the first row that has the highest score.
    """
    best_candidate_index = 0
    best_score = -np.inf
    for candidate_index, feature_row in enumerate(rows):
        score = float(policy.table_values[compute_cell_index(policy.table_cuts, feature_row)])
        for linear_term in policy.linear_terms:
            score += linear_term.weight * feature_row[linear_term.column]
        if len(policy.mlp_weights):
            score += _evaluate_mlp(policy.mlp_weights, feature_row, activations[0], activations[1])
        if policy.noise:
            # The negative logarithm of an exponential sample has a Gumbel distribution.
            score -= policy.noise * np.log(rng.standard_exponential())
        if score > best_score:
            best_candidate_index = candidate_index
            best_score = score
    return best_candidate_index


@no_alloc_kernel
def compute_cell_index(cuts: FeatureArray, row: FeatureArray) -> int:
    """Return the index in `Table.values` of the cell that contains the feature vector `row`.

    `cuts` holds the table's bin boundaries, from `compile_cuts`.
    """
    cell_index = 0
    bin_index = 0
    cut_count = 0
    for cut_index in range(len(cuts)):
        bin_index += row[int(cuts[cut_index, _CUT_FEATURE])] > cuts[cut_index, _CUT_THRESHOLD]
        cut_count += 1
        is_last_of_feature = (
            cut_index + 1 == len(cuts) or cuts[cut_index + 1, _CUT_FEATURE] != cuts[cut_index, _CUT_FEATURE]
        )
        if is_last_of_feature:
            cell_index = cell_index * (cut_count + 1) + bin_index
            bin_index = 0
            cut_count = 0
    return cell_index


@no_alloc_kernel
def compute_cell_indices(cuts: FeatureArray, rows: FeatureArray, cell_indices: IntArray) -> None:
    """Write the lookup table cell index of each feature vector in `rows` to `cell_indices`."""
    for row_index, feature_row in enumerate(rows):
        cell_indices[row_index] = compute_cell_index(cuts, feature_row)


@no_alloc_kernel
def _evaluate_mlp(
    weights: FeatureArray, feature_row: FeatureArray, first_activations: FeatureArray, second_activations: FeatureArray
) -> float:
    """Return the perceptron's score for `feature_row`. The two activation arrays are scratch buffers."""
    layer_width = weights.shape[1]
    second_layer_start = SCALED_FEATURE_COUNT + 1
    _evaluate_relu_layer(weights[:second_layer_start], feature_row, first_activations[:layer_width])
    _evaluate_relu_layer(weights[second_layer_start:-1], first_activations, second_activations[:layer_width])
    score = np.float32(0)
    for unit_index in range(layer_width):
        score += second_activations[unit_index] * weights[-1, unit_index]
    return float(score)


@no_alloc_kernel
def _evaluate_relu_layer(weights: FeatureArray, inputs: FeatureArray, outputs: FeatureArray) -> None:
    """Write `relu(inputs @ weights[:-1] + weights[-1])` to `outputs`."""
    input_count = len(weights) - 1
    for unit_index in range(len(outputs)):
        outputs[unit_index] = weights[input_count, unit_index]
    # Unrolling over four inputs is several times faster than one input at a time.
    for input_index in range(0, input_count - 3, 4):
        input_0, input_1, input_2, input_3 = (
            inputs[input_index],
            inputs[input_index + 1],
            inputs[input_index + 2],
            inputs[input_index + 3],
        )
        weights_0, weights_1, weights_2, weights_3 = (
            weights[input_index],
            weights[input_index + 1],
            weights[input_index + 2],
            weights[input_index + 3],
        )
        for unit_index in range(len(outputs)):
            outputs[unit_index] += (input_0 * weights_0[unit_index] + input_1 * weights_1[unit_index]) + (
                input_2 * weights_2[unit_index] + input_3 * weights_3[unit_index]
            )
    for input_index in range(input_count - input_count % 4, input_count):
        for unit_index in range(len(outputs)):
            outputs[unit_index] += inputs[input_index] * weights[input_index, unit_index]
    for unit_index in range(len(outputs)):
        outputs[unit_index] = max(outputs[unit_index], np.float32(0))
