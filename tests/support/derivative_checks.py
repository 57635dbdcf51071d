"""Checks a PyNumero NLP's derivatives against finite differences."""

import numpy as np


def check_derivatives(nlp, x, step=1e-6):
    rng = np.random.default_rng(0)
    y = rng.normal(size=nlp.n_constraints())
    nlp.set_duals(y)
    nlp.set_obj_factor(0.7)

    def at(point):
        nlp.set_primals(point)
        gradient = 0.7 * nlp.evaluate_grad_objective() + nlp.evaluate_jacobian().T @ y
        return np.hstack([nlp.evaluate_objective(), nlp.evaluate_constraints(), gradient])

    for direction in rng.normal(size=(3, len(x))):
        differences = (at(x + step * direction) - at(x - step * direction)) / (2 * step)
        nlp.set_primals(x)
        matrices = nlp.evaluate_grad_objective(), nlp.evaluate_jacobian(), nlp.evaluate_hessian_lag()
        exact = np.hstack([matrix @ direction for matrix in matrices])
        np.testing.assert_allclose(exact, differences, rtol=1e-5, atol=1e-6 * (1 + np.abs(exact).max()))
