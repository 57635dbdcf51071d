"""Times a CVaR limit and a five-stage tree beside plain two-stage problems of their size, in CPU seconds."""

import os
import sys
import time
from pathlib import Path

os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))

import numpy as np
from reservoir import TAIL, period, with_dam

from graphopt.solvers.ipm.driver import KERNEL


def reservoir(counts, limit=None):
    """A stage for each count of scenarios, with any limit on the CVaR of all that is spent."""
    (graph, dam), rng, last = with_dam(), np.random.default_rng(0), None
    for stage, count in enumerate(counts):
        data = {"inflow": rng.uniform(0, 5, count), "price": rng.uniform(1, 3, count)}
        links = {"size": dam.size, "threshold": dam.threshold, "before": dam.level, "spent": dam.spent}
        parents = None
        if last is not None:
            links |= {"before": last["level"], "spent": last["spent_after"]}
            parents = np.arange(count) * len(last) // count
        weights = np.full(count, 1 / count)
        last = graph.add_scenarios(f"stage{stage}", period(0.05), data, links, weights, parents=parents)
    if limit is not None:
        graph.link(dam.threshold + last.total("excess") / TAIL <= limit)
    return graph


def timed(label, counts, limit=None):
    began = time.process_time()
    solution = reservoir(counts, limit).solve()
    seconds = time.process_time() - began
    print(
        f"{label:10}{sum(counts):8} scenarios {seconds:6.2f} s, {solution.iterations} iterations", flush=True
    )
    return seconds


if __name__ == "__main__":
    KERNEL.ready()
    reservoir([2, 4], 3.0).solve()
    tree = [10**stage for stage in range(1, 6)]
    print(f"ratio {timed('CVaR', tree[-1:], 2.0) / timed('two-stage', tree[-1:]):.2f}")
    print(f"ratio {timed('tree', tree) / timed('two-stage', [sum(tree)]):.2f}")
