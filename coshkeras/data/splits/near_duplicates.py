"""Detection of near-duplicates, such as recompressed images and video frames, from thumbnails.

A set of near-duplicates is an isolated single-linkage cluster within one class. Its longest link
is below a fifth of both the images' contrast and the distance to the tenth image outside the set.
Contrast alone is insufficient: all photos from a fixed camera are close to one another, but they
are as close to the other classes, or they make up their whole class.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from coshkeras.data.splits.duplicates import label_components

_DISTANCE_RATIO = 0.2
_NEIGHBOR_COUNT = 10
_MAX_CLASS_FRACTION = 0.8  # A larger set would leave too little of its class for a second split.
_PRUNING_RATIO = 0.7  # A rejected cluster is cut at this fraction of its longest link.
_COMPONENT_COUNT = 40
_CHUNK_ROWS = 256


class _Points(NamedTuple):
    """Thumbnails in order of brightness, whose difference is a lower bound on their distance."""

    vectors: np.ndarray
    squared_norms: np.ndarray
    brightness: np.ndarray
    indices: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> _Points:
        return _Points(*(array[rows] for array in self))


def find_near_duplicates(thumbnails: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield arrays of shape (2, link count) whose links connect each set of near-duplicates."""
    root_size = np.float32(thumbnails.shape[1] ** 0.5)
    order = np.argsort(thumbnails.sum(axis=1), kind="stable")
    vectors = thumbnails[order]
    vectors /= max(vectors.max(), -vectors.min()) or 1
    radii = _DISTANCE_RATIO * root_size * vectors.std(axis=1)
    vectors -= vectors.mean(axis=0)  # Centering keeps small distances accurate in float32.
    points = _Points(vectors, np.vecdot(vectors, vectors), vectors.sum(axis=1) / root_size, order)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels[order] == label)
        class_points = points.select_rows(rows)
        links, lengths = _build_spanning_forest(class_points, radii[rows])
        for accepted in _select_isolated_clusters(links, lengths, class_points, points):
            yield class_points.indices[accepted]


def _build_spanning_forest(points: _Points, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the links and lengths of a minimum spanning forest of the pairs within `radii`.

    Each point is linked only to its nearest predecessors. That bounds the number of links, and,
    unlike a nearest-neighbor graph, also connects clusters of more than `_NEIGHBOR_COUNT` points.
    """
    rows, columns, lengths = [], [], []
    projected = _project_points(points)
    for chunk, window, bounds in _iterate_distances(projected, projected, radii, only_darker=True):
        is_near = bounds < radii[chunk, None] ** 2
        is_near[:, -len(bounds) :][np.triu_indices(len(bounds))] = False
        row, column = (np.flatnonzero(is_near.any(axis=axis)) for axis in (1, 0))
        is_near, row, column = is_near[row][:, column], chunk.start + row, window.start + column
        distances = _compute_distances(points.select_rows(row), points.select_rows(column))
        distances[~is_near] = np.inf
        limits = radii[row] ** 2
        if len(column) > _NEIGHBOR_COUNT:
            nearest = np.partition(distances, _NEIGHBOR_COUNT - 1)[:, _NEIGHBOR_COUNT - 1]
            limits = np.minimum(limits, nearest)
        first, second = np.nonzero(distances <= limits[:, None])
        rows.append(row[first])
        columns.append(column[second])
        lengths.append(distances[first, second].clip(1e-12) ** 0.5)  # SciPy reads 0 as no link.
    coordinates = np.concatenate(rows), np.concatenate(columns)
    graph = sparse.csr_array((np.concatenate(lengths), coordinates), shape=(len(radii),) * 2)
    forest = sparse.csgraph.minimum_spanning_tree(graph).tocoo()
    return np.stack(forest.coords), forest.data


def _select_isolated_clusters(
    links: np.ndarray, lengths: np.ndarray, class_points: _Points, all_points: _Points
) -> Iterator[np.ndarray]:
    """Yield the links of each isolated cluster, and cut the other clusters until none remains."""
    count = len(class_points.indices)
    cut_lengths = np.full(count, np.inf)  # Of the shortest link that was cut at each point.
    while lengths.size:
        clusters = label_components(count, links)
        link_clusters, sizes = clusters[links[0]], np.bincount(clusters)
        longest = np.zeros(len(sizes))
        np.maximum.at(longest, link_clusters, lengths)
        # Each cluster is represented by its point that is nearest to another cluster.
        by_cut_length = np.argsort(cut_lengths, kind="stable")
        representatives = by_cut_length[np.unique(clusters[by_cut_length], return_index=True)[1]]

        cluster_ids = np.full(len(all_points.indices), -1)
        cluster_ids[class_points.indices] = clusters
        is_isolated = (sizes > 1) & (sizes <= _MAX_CLASS_FRACTION * count)
        for references, max_neighbors, is_tested in (
            (class_points, np.minimum(_NEIGHBOR_COUNT, (count - sizes) / 2), sizes > 1),
            (all_points, np.full(len(sizes), _NEIGHBOR_COUNT), sizes > _NEIGHBOR_COUNT),
        ):
            rows = np.sort(representatives[is_isolated & is_tested])
            tested = clusters[rows]
            radii = longest[tested] / _DISTANCE_RATIO
            counts = _count_neighbors(
                class_points.select_rows(rows), references, radii, cluster_ids
            )
            is_isolated[tested] = counts < max_neighbors[tested]

        yield links[:, is_isolated[link_clusters]]
        is_kept = ~is_isolated[link_clusters] & (lengths < _PRUNING_RATIO * longest[link_clusters])
        np.minimum.at(cut_lengths, links[:, ~is_kept].ravel(), np.tile(lengths[~is_kept], 2))
        links, lengths = links[:, is_kept], lengths[is_kept]


def _count_neighbors(
    queries: _Points, references: _Points, radii: np.ndarray, cluster_ids: np.ndarray
) -> np.ndarray:
    """Count the `references` within each query's radius that are outside its cluster."""
    counts = np.zeros(len(radii), int)
    for chunk, window, distances in _iterate_distances(queries, references, radii):
        query_ids = cluster_ids[queries.indices[chunk], None]
        is_outside = query_ids != cluster_ids[references.indices[window]]
        counts[chunk] = np.count_nonzero(is_outside & (distances < radii[chunk, None] ** 2), axis=1)
    return counts


def _iterate_distances(
    queries: _Points, references: _Points, radii: np.ndarray, only_darker: bool = False
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Yield chunks of `queries`, the `references` that may be in range, and squared distances.

    With `only_darker`, `references` must be `queries`, and each window ends with its chunk.
    """
    for start in range(0, len(radii), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        brightness = queries.brightness[chunk]
        bounds = (brightness - radii[chunk]).min(), (brightness + radii[chunk]).max()
        first, last = np.searchsorted(references.brightness, bounds)
        window = slice(min(first, start), chunk.stop) if only_darker else slice(first, last)
        distances = _compute_distances(queries.select_rows(chunk), references.select_rows(window))
        yield chunk, window, distances


def _compute_distances(queries: _Points, references: _Points) -> np.ndarray:
    distances = (-2 * queries.vectors) @ references.vectors.T
    distances += references.squared_norms
    distances += queries.squared_norms[:, None]
    return np.asarray(distances)


def _project_points(points: _Points) -> _Points:
    """Keep the main principal components, whose distances are cheap lower bounds."""
    if len(points.indices) <= 4 * _CHUNK_ROWS:
        return points
    sample = points.vectors[:: len(points.indices) // _CHUNK_ROWS]
    vectors = points.vectors @ np.linalg.eigh(sample.T @ sample)[1][:, -_COMPONENT_COUNT:]
    return points._replace(vectors=vectors, squared_norms=np.vecdot(vectors, vectors))
