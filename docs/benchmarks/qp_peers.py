"""Other QP layers. From the sizes, each function makes a callable that takes Q, q, G and h."""

from functools import partial

import moreau
import moreau.torch
import proxsuite.torch.qplayer
import qpth.qp
import torch

NOTHING = torch.empty(0, dtype=torch.float64)


def with_proxsuite(*_):
    layer = proxsuite.torch.qplayer.QPFunction()
    return lambda Q, q, G, h: layer(Q, q, NOTHING, NOTHING, G, torch.full_like(h, -1e20), h)[0]


def with_qpth(*_):
    layer = qpth.qp.QPFunction(verbose=-1, check_Q_spd=False)
    return lambda Q, q, G, h: layer(Q, q, G, h, NOTHING, NOTHING)


def with_moreau(method, batch, n, m):
    def full(rows):
        return n * torch.arange(rows + 1), torch.arange(n).repeat(rows)

    settings = moreau.Settings(device="cpu", batch_size=batch, solver=method, enable_grad=True)
    solver = moreau.torch.Solver(n, m, *full(n), *full(m), moreau.Cones(num_nonneg_cones=m), settings)
    return lambda Q, q, G, h: solver.solve(Q.reshape(batch, -1), G.reshape(batch, -1), q, h).x


PEERS = {
    "proxsuite": with_proxsuite,
    "moreau active set": partial(with_moreau, "active_set"),
    "moreau interior": partial(with_moreau, "ipm"),
    "qpth": with_qpth,
}
