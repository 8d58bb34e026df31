"""Formatting of metrics for display. The suffix of a metric's name determines its unit."""


def format_label(metric: str) -> str:
    """Convert a metric name to a label without its unit: `camera.mean_delay_s` becomes "camera: mean delay"."""
    prefix, _, base_name = metric.rpartition(".")
    unit_suffix = "_s" if _is_duration(base_name) else "_j"
    label = base_name.removesuffix(unit_suffix).replace("_", " ")
    return f"{prefix}: {label}" if prefix else label


def get_display_unit(metric: str, value: float) -> tuple[float, str]:
    """Return the scale factor and unit for displaying a metric's value, such as `(1000, " ms")` for 0.02 s."""
    if _is_duration(metric):
        return (1000, " ms") if abs(value) < 1 else (1, " s")
    if metric.endswith(("fraction", "utilisation")):
        return 100, "%"
    if metric.endswith("_j"):
        return 1, " J"
    return 1, ""


def format_metric(metric: str, value: float | None, margin: float | None = None, signed: bool = False) -> str:
    """Format a metric's value with its unit.

    Args:
        metric: The metric's name, whose suffix determines the unit.
        value: The value, or None if it is unavailable.
        margin: The half-width of the value's confidence interval, if it has one.
        signed: Whether to prefix a positive value with "+".

    Returns:
        Text such as "12.3 ± 0.4 ms", or "-" if `value` is None.
    """
    if value is None:
        return "-"
    scale_factor, unit = get_display_unit(metric, value)
    scaled_magnitude = abs(value) * scale_factor
    is_exact_count = not unit and scaled_magnitude % 1 == 0 and not margin
    decimal_count = 0 if is_exact_count else sum(scaled_magnitude < threshold for threshold in (100, 10, 1))
    sign_option = "+" if signed and value else ""
    margin_text = f" ± {margin * scale_factor:,.{decimal_count}f}" if margin else ""
    return f"{value * scale_factor:{sign_option},.{decimal_count}f}{margin_text}{unit}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which gets a plural "s" unless `count` is 1."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def truncate_label(name: str, max_length: int = 24) -> str:
    """Return `name` as a printable plot label. If it exceeds `max_length`, replace its middle with an ellipsis."""
    label = "".join(character if character.isprintable() else " " for character in name)
    if len(label) <= max_length:
        return label
    return f"{label[: max_length // 2 - 1]}…{label[-max_length // 2 :]}"


def _is_duration(metric_name: str) -> bool:
    return metric_name.endswith("_s") and not metric_name.endswith("_per_s")
