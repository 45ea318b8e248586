"""Which queries see which keys, in a prefix tree."""

import numpy as np
from numpy.typing import NDArray

from skerry.attention.prefix_tree import PrefixTree


class Visibility:
    """The attention mask of a prefix tree, as ranges: key j is seen by the queries `first[j]:end[j]`.

    Every node has a key. `is_query` marks the nodes that are computed, if the others' keys come from a cache.
    Nodes are numbered depth first, so a node's descendants follow it without a gap.
    """

    def __init__(self, tree: PrefixTree, is_query: NDArray[np.bool_] | None = None) -> None:
        self.tree = tree
        self.is_query = np.ones(tree.size, bool) if is_query is None else is_query  # [nodes]
        self.key_positions = tree.positions()  # [nodes]
        self.query_positions = self.key_positions[self.is_query]  # [queries]
        self.queries_before = np.concatenate([[0], np.cumsum(self.is_query)])  # [nodes + 1]
        self.subtree_ends = tree.subtree_ends()  # [nodes]
        self.first = self.queries_before[:-1]
        self.end = self.queries_before[self.subtree_ends]

    def queries_that_see(self, start: int, stop: int) -> range:
        """The smallest range that holds every query that sees one of the keys `start:stop`."""
        return range(self.first[start], self.end[start:stop].max())
