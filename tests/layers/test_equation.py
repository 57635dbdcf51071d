import pytest
import torch
from scipy.special import lambertw
from torch.autograd import gradcheck

from graphopt import ModelError
from graphopt.layers import EquationLayer, LayerError


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_lamberts_function_and_its_derivative(dtype, tolerance):
    x = torch.logspace(-2, 5, 8, dtype=dtype)[:, None].requires_grad_()
    layer = EquationLayer(lambda z, x: z * z.exp() - x, 1)
    (z := layer(x)).sum().backward()
    exact = torch.from_numpy(lambertw(x.detach().double().numpy()).real).to(dtype)
    assert z.dtype == dtype and torch.allclose(z, exact, tolerance, tolerance)
    assert torch.allclose(x.grad, exact / x / (1 + exact), 10 * tolerance)
    with torch.inference_mode():
        assert torch.allclose(layer(x[3]), exact[3], tolerance)


class Equilibrium(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(3, 3).double()

    def forward(self, z, x, gain):
        return z - torch.tanh(gain * self.mix(z) + x)


def test_gradients_reach_batched_and_shared_arguments_and_parameters():
    layer = EquationLayer(Equilibrium(), 3, tol=1e-14, warm_start=True)
    x, gain = (torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3), (3,)))
    assert gradcheck(lambda x, gain, *_: layer(x, gain), (x, gain, *layer.parameters()), nondet_tol=1e-10)
    assert len(list(layer.parameters())) == 2


def test_the_start_picks_the_root_and_an_entry_without_one_is_named_or_masked():
    x = torch.tensor([[4.0], [-1], [9]], dtype=torch.float64, requires_grad=True)
    with pytest.raises(LayerError, match=r"entry 1 ended as \w+ \(its residual is 1\)"):
        EquationLayer(lambda z, x: z**2 - x, 1)(x, start=[1])
    layer = EquationLayer(lambda z, x: z**2 - x, 1, "mask")
    (z := layer(x, start=torch.tensor([[1.0], [1], [-1]]).double())).sum().backward()
    assert z[:, 0].tolist() == pytest.approx([2, 0, -3]) and layer.solved.tolist() == [True, False, True]
    assert x.grad[:, 0].tolist() == pytest.approx([1 / 4, 0, -1 / 6])
    with pytest.raises(ModelError, match=r"z's shape \(3, 2\)"):
        EquationLayer(lambda z, x: z.sum(1), 2)(x)
