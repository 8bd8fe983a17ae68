"""One round per input line of a library's loop that waits for memory. The argument is "search" or a join's keys."""

# mypy: disable-error-code="import-not-found, import-untyped"
import sys
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csgraph

dice = np.random.default_rng(1)


def join(highest: int) -> Callable[[], int]:
    """Looks up orders' customers, whose numbers are below `highest`, in the hash table of an index."""
    customers = pd.Index(dice.permutation(highest)[:8_000_000])
    orders = dice.integers(0, highest, 12_000_000)

    def one_round() -> int:
        first = int(dice.integers(0, len(orders) - 1_000_000))
        return int(customers.get_indexer(orders[first : first + 1_000_000]).sum())

    return one_round


def search() -> Callable[[], int]:
    """Searches a random graph, breadth first, from a new vertex."""
    vertices, degree = 2_000_000, 32
    ends = dice.integers(0, vertices, vertices * degree, dtype=np.int32)
    starts = np.arange(0, len(ends) + 1, degree, dtype=np.int32)
    graph = sparse.csr_matrix((np.ones(len(ends)), ends, starts), shape=(vertices, vertices))

    def one_round() -> int:
        order = csgraph.breadth_first_order(graph, int(dice.integers(0, vertices)), return_predecessors=False)
        return int(order[-1])

    return one_round


work = search() if sys.argv[1] == "search" else join(int(sys.argv[1]))
for _ in sys.stdin:
    print(work(), "\nROUND_END", flush=True)
