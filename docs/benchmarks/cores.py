"""Times the same work on one core and on two. Name the parts to run, or none for all of them.

Two cores that share caches and memory cannot double the speed. So each problem is also solved twice at once,
by processes that share nothing, and that gain is shown as the machine's ceiling.
"""

import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from solving import run

REPEATS = 2


def solving():
    print("| Problem | One core | Two threads | Two ranks | Ceiling |")
    for name, size in ("Estimation", [5000]), ("Reactor", [3000]), ("Network", [1000]), ("Dispatch", [200]):
        one, threads, ranks = run(name, size), run(name, size, cores=[0, 1]), run(name, size, ranks=2)
        assert threads["objective"] == one["objective"], "the answer must not depend on the threads"
        with ThreadPoolExecutor(2) as pool:
            both = [pool.submit(run, name, size, cores=[core]) for core in (0, 1)]
        apart = statistics.mean(each.result()["seconds"] for each in both) / 2
        gains = (one["seconds"] / seconds for seconds in (threads["seconds"], ranks["seconds"], apart))
        print(
            f"| {name} {size} | {one['seconds']:.1f} s", *map("{:.2f}".format, gains), sep=" | ", flush=True
        )


def _compare(label, work):
    """The numbers of threads take turns in this process."""
    seconds, results = {1: [], 2: []}, {work()}
    for threads in [1, 2] * REPEATS:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        began = time.perf_counter()
        results.add(work())
        seconds[threads].append(time.perf_counter() - began)
    del os.environ["OMP_NUM_THREADS"]
    assert len(results) == 1, "the answer must not depend on the threads"
    one, two = map(statistics.mean, seconds.values())
    print(f"| {label} | {one:.2f} s | {one / two:.2f} |", flush=True)


def layer(batch=1024, n=50, calls=10):
    """Forward and backward through dense QPs with n variables and n inequalities."""
    import torch

    from graphopt.layers import QPLayer

    torch.manual_seed(0)
    torch.set_num_threads(1)
    root, G = torch.randn(2, batch, n, n, dtype=torch.float64)
    q, h = torch.randn(2, batch, n, dtype=torch.float64)
    arguments = [tensor.requires_grad_() for tensor in (root @ root.mT + torch.eye(n), q, G, h.abs())]

    def work():
        for _ in range(calls):
            total = QPLayer()(*arguments).sum()
            torch.autograd.grad(total, arguments)
        return total.item()

    _compare("QPLayer", work)


def training():
    from graphopt.control import train
    from graphopt.models import quadtank

    _compare("The quadruple tank", lambda: train(quadtank.problem()).cost)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (solving, layer, training)}
    for name in sys.argv[1:] or parts:
        print(f"== {name}", flush=True)
        parts[name]()
