"""Random sites, random rates and distance-based links, as in the scenario of Zheng et al. (2025)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import asdict

from hwctl.domains.edge.types import Link, Node, Site

MAX_DEGREE = 3
"""The maximum number of derived links at one site."""
_CANDIDATE_NEIGHBOUR_COUNT = 14
"""The number of nearest sites that are considered as the other end of a site's links."""


def sample_sites(site_count: int, rng: np.random.Generator) -> list[Site]:
    """Return `site_count` sites at uniformly random coordinates in an 11 km square.

    Their `service_rate` and `arrival_rate` are None.
    """
    coordinates = rng.uniform(0, 0.1, (site_count, 2)).round(7).tolist()
    return [
        Site(f"n{site_index + 1}", latitude=latitude, longitude=longitude)
        for site_index, (latitude, longitude) in enumerate(coordinates)
    ]


def sample_missing_rates(sites: Sequence[Site], rng: np.random.Generator) -> list[Node]:
    """Convert each `Site` to a `Node`, sampling a random `service_rate` or `arrival_rate` where the site has None.

    Args:
        sites: The rows of the nodes table.
        rng: The random number generator.

    Returns:
        A node for each site. Its capacity (`service_rate * workers`) is sampled from N(15, 6) and its arrival rate from
        N(10, 4), in tasks per second. The pair is resampled until the arrival rate exceeds 0.5 and the capacity exceeds
        the arrival rate by more than 0.25. A rate that the site gives then replaces the sampled one.
    """
    nodes = []
    for site in sites:
        capacity = arrival_rate = 0.0
        while arrival_rate <= 0.5 or capacity <= arrival_rate + 0.25:
            capacity = round(rng.normal(15, 6), 2)
            arrival_rate = round(rng.normal(10, 4), 2)
        sampled_fields: dict[str, Any] = {"service_rate": capacity / site.workers, "arrival_rate": arrival_rate}
        given_fields = {field_name: value for field_name, value in asdict(site).items() if value is not None}
        nodes.append(Node(**sampled_fields | given_fields))
    return nodes


def derive_links(sites: Sequence[Site], delay_range_s: tuple[float, float]) -> list[Link]:
    """Link nearby sites, with at most `MAX_DEGREE` links per site.

    A first pass greedily builds a minimum spanning forest. A second pass adds other short links.

    Args:
        sites: The sites, all with coordinates.
        delay_range_s: The delays of the shortest and of the longest link. Other delays are interpolated by distance.
            If all links are equally long, they get the first delay.

    Returns:
        The links, or an empty list for fewer than two sites.
    """
    # Importing networkx takes longer than most plans, and a cluster with explicit links does not need it.
    from networkx.utils import UnionFind

    site_count = len(sites)
    if site_count < 2:
        return []
    candidate_lengths, median_nearest_distance = _find_candidate_links(sites)
    max_extra_length = 3 * median_nearest_distance
    components = UnionFind(range(site_count))
    degrees = [0] * site_count
    link_lengths: dict[tuple[int, int], float] = {}
    for is_spanning_pass in (True, False):
        for (first_index, second_index), link_length in candidate_lengths.items():
            if (
                degrees[first_index] >= MAX_DEGREE
                or degrees[second_index] >= MAX_DEGREE
                or (first_index, second_index) in link_lengths
            ):
                continue
            is_accepted = (
                components[first_index] != components[second_index]
                if is_spanning_pass
                else link_length <= max_extra_length
            )
            if is_accepted:
                components.union(first_index, second_index)
                link_lengths[first_index, second_index] = link_length
                degrees[first_index] += 1
                degrees[second_index] += 1
    accepted_lengths = np.array(list(link_lengths.values()))
    min_delay_s, max_delay_s = delay_range_s
    delays_s = min_delay_s + (max_delay_s - min_delay_s) * (accepted_lengths - accepted_lengths.min()) / max(
        np.ptp(accepted_lengths), 1e-9
    )
    return [
        Link(sites[first_index].id, sites[second_index].id, round(delay_s, 9))
        for (first_index, second_index), delay_s in zip(link_lengths, delays_s.tolist(), strict=True)
    ]


def _find_candidate_links(sites: Sequence[Site]) -> tuple[dict[tuple[int, int], float], float]:
    """Find the pairs of sites that may be linked: each site with up to `_CANDIDATE_NEIGHBOUR_COUNT` nearest sites.

    Returns:
        A mapping from pairs of site indices to distances, shortest first, and the median distance from a site to its
        nearest neighbour. Distances are chords of the unit sphere.
    """
    from scipy.spatial import KDTree  # slower to import than most plans are to compute

    site_count = len(sites)
    latitudes_rad, longitudes_rad = np.radians(np.array([(site.latitude, site.longitude) for site in sites], float)).T
    unit_vectors = np.c_[
        np.cos(latitudes_rad) * np.cos(longitudes_rad),
        np.cos(latitudes_rad) * np.sin(longitudes_rad),
        np.sin(latitudes_rad),
    ]
    nearest_site_count = min(site_count, _CANDIDATE_NEIGHBOUR_COUNT + 1)  # the nearest result is the site itself
    distances, neighbour_indices = map(np.asarray, KDTree(unit_vectors).query(unit_vectors, nearest_site_count))
    index_pairs = np.sort(
        np.c_[np.repeat(np.arange(site_count), nearest_site_count), neighbour_indices.ravel()], axis=1
    )
    sort_order = np.lexsort((index_pairs[:, 1], index_pairs[:, 0], distances.ravel()))
    sorted_pair_distances = zip(index_pairs[sort_order].tolist(), distances.ravel()[sort_order], strict=True)
    lengths_by_pair = {
        (first_index, second_index): link_length
        for (first_index, second_index), link_length in sorted_pair_distances
        if first_index != second_index
    }
    return lengths_by_pair, float(np.median(distances[:, 1]))
