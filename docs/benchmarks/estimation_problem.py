"""The estimation case study: 6 parameters, and 120 variables an experiment with no freedom among them."""

import casadi as ca
import numpy as np
from two_stage import TwoStage, ranges

from graphopt.models import estimation


class Estimation(TwoStage):
    def __init__(self, scenarios=1000, seed=0):
        self.experiments = estimation.synthetic_experiments(scenarios, seed)
        self.data = self.experiments._asdict()
        _, self.samples, self.species = self.experiments.measured.shape
        self.steps = self.samples * estimation.STEPS_PER_SAMPLE
        self.first = (estimation.KINETICS_GUESS, *np.transpose(estimation.KINETICS_BOUNDS))
        self.own = ranges((self.steps * self.species, estimation.CONCENTRATION_GUESS, -np.inf, np.inf))

    def template(self):
        return estimation.graph(data=self.experiments)

    def add_scenario(self, block, x, temperature, charge, measured):
        estimation.add_batch(block, x, temperature, charge, measured, self.samples)
        return block.misfit

    def casadi_scenario(self, x, y, temperature, charge, measured):
        c = ca.horzcat(charge, ca.reshape(y, self.species, -1))
        k = estimation.rate_constants(x, temperature, ca.exp)
        slope = ca.vertcat(*estimation.production(k, ca.vertsplit(c)))
        balance = c[:, 1:] - c[:, :-1] - estimation.DURATION / self.steps / 2 * (slope[:, 1:] + slope[:, :-1])
        sampled = c[:, estimation.STEPS_PER_SAMPLE :: estimation.STEPS_PER_SAMPLE]
        return ca.sumsqr(ca.vec(sampled) - measured) / estimation.NOISE**2, [(balance, 0, 0)]
