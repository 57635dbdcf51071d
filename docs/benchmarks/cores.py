"""Times the same work with one thread and with two, taking turns in one process. Building counts."""

import os
import statistics
import time

import torch
from dispatch_problem import Dispatch
from estimation_problem import Estimation
from network_problem import Network
from reactor_problem import Reactor

from graphopt.layers import QPLayer

REPEATS = 2


def solving(problem):
    return lambda: problem.template().solve().objective


def through_a_layer(batch, n, calls=10):
    """Forward and backward through dense QPs with n variables and n inequalities."""
    root, G = torch.randn(2, batch, n, n, dtype=torch.float64)
    q, h = torch.randn(2, batch, n, dtype=torch.float64)
    arguments = [tensor.requires_grad_() for tensor in (root @ root.mT + torch.eye(n), q, G, h.abs())]

    def run():
        for _ in range(calls):
            total = QPLayer()(*arguments).sum()
            torch.autograd.grad(total, arguments)
        return total.item()

    return run


def timed(work, threads):
    os.environ["OMP_NUM_THREADS"] = str(threads)
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for warm_up in solving(Reactor(40)), solving(Reactor(40)), through_a_layer(2, 3):
        warm_up()
    for name, work in {
        "Estimation, 5,000 scenarios": solving(Estimation(5000)),
        "Reactor design, 3,000": solving(Reactor(3000)),
        "Gas network, 1,000": solving(Network(1000)),
        "Dispatch, 200": solving(Dispatch()),
        "`QPLayer`, 1,024 × 50 × 50, ten calls": through_a_layer(1024, 50),
    }.items():
        runs = [timed(work, threads) for _ in range(REPEATS) for threads in (1, 2)]
        assert len({result for _, result in runs}) == 1, "the answer must not depend on the threads"
        one, two = (statistics.mean(seconds for seconds, _ in runs[first::2]) for first in (0, 1))
        print(f"| {name} | {one:.2f} | {two:.2f} | {one / two:.2f} |", flush=True)
