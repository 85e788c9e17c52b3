"""Finding the shuffles of a Dask DataFrame from the topology of its task graph.

Merges, sorts and deduplication shuffle rows between partitions. The resulting order depends on the
schedule, and also on the selected columns, because Dask fuses the partitions of narrow selections.
So two computations of one shuffle can disagree, whichever shuffle method they use.

A layer is the set of tasks whose keys start with one name. It is a shuffle if two of its tasks take
rows from the same two or more partitions, directly or through a barrier task.
"""

import collections
from collections.abc import Hashable, Mapping
from typing import Any

from widemargin.engine.runtime.extras import import_extra

# For each source layer, the topological indices spanned by the partitions that a task's rows come
# from. Two tasks with an equal range longer than 1 share its first and its last partition.
PartitionRanges = dict[Hashable, range]


def find_shuffles(collection: Any) -> set[Hashable]:
    """The names of the shuffle layers of a DataFrame, or of those that an array was made from."""
    graph = collection.__dask_graph__()
    if not hasattr(graph, "layers"):
        return _find_shuffle_layers(graph)
    # A conversion puts the DataFrame's whole graph in one root of the array's HighLevelGraph.
    # Array operations above it, such as `rechunk` and `X[indices]`, have a defined order.
    roots = [graph.layers[name] for name, inputs in graph.dependencies.items() if not inputs]
    return set().union(*map(_find_shuffle_layers, roots))


def _find_shuffle_layers(graph: Mapping[Any, Any]) -> set[Hashable]:
    core = import_extra("dask.core", "dask")
    tasks = dict(graph)
    # A persisted partition is a future, which refers to its own key.
    dependencies = {key: core.get_dependencies(tasks, key) - {key} for key in tasks}
    layer_sizes = collections.Counter(map(_get_layer_name, tasks))
    ranges: dict[Any, PartitionRanges] = {}
    reader_counts: collections.Counter[tuple[Hashable, ...]] = collections.Counter()
    for index, key in enumerate(core.toposort(tasks, dependencies)):
        layer = _get_layer_name(key)
        inputs = [input_key for input_key in dependencies[key] if ranges[input_key]]
        # Beside a partitioned input, a single task is a broadcast value, such as a column's mean.
        partitioned = [other for other in inputs if layer_sizes[_get_layer_name(other)] > 1]
        ranges[key] = _merge_ranges([ranges[other] for other in partitioned or inputs])
        gathers = [(layer, source, span) for source, span in ranges[key].items() if len(span) > 1]
        reader_counts.update(gathers)
        if layer_sizes[layer] > 1 and (gathers or not inputs):  # it starts a new partitioning
            ranges[key] = {layer: range(index, index + 1)}
    return {layer for (layer, _, _), count in reader_counts.items() if count > 1}


def _get_layer_name(key: Any) -> Hashable:
    return key[0] if isinstance(key, tuple) else key


def _merge_ranges(inputs: list[PartitionRanges]) -> PartitionRanges:
    merged: PartitionRanges = {}
    for ranges in inputs:
        for source, span in ranges.items():
            other = merged.get(source, span)
            merged[source] = range(min(span.start, other.start), max(span.stop, other.stop))
    return merged
