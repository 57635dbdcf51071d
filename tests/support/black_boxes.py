"""One small process, stated in Pyomo and as each kind of black box.

It has the inputs a and b, the residual a·b − exp(c), and the outputs a² / b and sin(a + c).
"""

import math
import subprocess

import numpy as np
import pyomo.environ as pyo
from pyomo.contrib.pynumero.interfaces.external_grey_box import ExternalGreyBoxBlock, ExternalGreyBoxModel
from pyomo.contrib.pynumero.interfaces.nlp import NLP
from scipy.sparse import coo_matrix, diags_array

from graphopt import ModelGraph

# Only the first fields of AMPL's two structures are declared, which is all that these functions read.
_SOURCE = r"""
#include <math.h>
#include <string.h>
typedef struct {
    int n, nr, *at; double *ra; const char **sa; double *derivs, *hes; char *dig;
    void *funcinfo, *AE, *f, *tva; const char *Errmsg;
} arglist;
typedef struct Exports {
    void *StdErr;
    void (*Addfunc)(const char *, double (*)(arglist *), int, int, void *, struct Exports *);
} Exports;

static double ratio(arglist *al) {
    double a = al->ra[0], b = al->ra[1];
    const char *mode = al->sa[0];
    if (b <= 0) { al->Errmsg = "b must be positive"; return 0; }
    if (al->derivs && !strcmp(mode, "values")) { al->Errmsg = "'no derivatives"; return 0; }
    if (al->hes && !strcmp(mode, "gradient")) { al->Errmsg = "\"no Hessian"; return 0; }
    if (al->derivs) {
        al->derivs[0] = *(double *)al->funcinfo * a / b; al->derivs[1] = -a * a / (b * b);
    }
    if (al->hes) { al->hes[0] = 2 / b; al->hes[1] = -2 * a / (b * b); al->hes[2] = 2 * a * a / (b * b * b); }
    return a * a / b;
}
static double power = 2;
void funcadd_ASL(Exports *ae) { ae->Addfunc("ratio", ratio, 1, 3, &power, ae); }
"""


def compiled_library(folder):
    (source := folder / "ratio.c").write_text(_SOURCE)
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "ratio.so", source], check=True)
    return str(folder / "ratio.so")


def ratio(a, mode, b):
    return a * a / math.sqrt(b) ** 2


def ratio_gradient(arguments, fixed):
    a, _, b = arguments
    return [2 * a / b, None, -a * a / b**2]


def ratio_hessian(arguments, fixed):
    a, _, b = arguments
    return [2 / b, None, None, -2 * a / b**2, None, 2 * a * a / b**3]


def ratio_fgh(arguments, order, fixed):
    return ratio(*arguments), ratio_gradient(arguments, fixed), ratio_hessian(arguments, fixed)


class Process(ExternalGreyBoxModel):
    """Its matrices drop their zeros, as those of many users do."""

    gain = 1.0
    n_points = 0

    def input_names(self):
        return ["a", "b", "c"]

    def equality_constraint_names(self):
        return ["balance"]

    def output_names(self):
        return ["ratio", "wave"]

    def set_input_values(self, values):
        self.x, self.n_points = values, self.n_points + 1

    def evaluate_equality_constraints(self):
        a, b, c = self.x
        return np.array([self.gain * a * b - math.exp(c)])

    def evaluate_outputs(self):
        a, b, c = self.x
        return np.array([ratio(a, "", b), math.sin(a + c)])

    def evaluate_jacobian_equality_constraints(self):
        a, b, c = self.x
        return coo_matrix([[self.gain * b, self.gain * a, -math.exp(c)]])

    def evaluate_jacobian_outputs(self):
        a, b, c = self.x
        return coo_matrix([[2 * a / b, -a * a / b**2, 0], [math.cos(a + c), 0, math.cos(a + c)]])


class ProcessWithHessians(Process):
    def set_equality_constraint_multipliers(self, values):
        (self.y,) = values

    def set_output_constraint_multipliers(self, values):
        self.z = values

    def evaluate_hessian_equality_constraints(self):
        return self.y * coo_matrix([[0, 0, 0], [self.gain, 0, 0], [0, 0, -math.exp(self.x[2])]])

    def evaluate_hessian_outputs(self):
        a, b, c = self.x
        of_ratio = np.array([[2 / b, 0, 0], [-2 * a / b**2, 2 * a * a / b**3, 0], [0, 0, 0]])
        of_wave = -math.sin(a + c) * np.array([[1, 0, 0], [0, 0, 0], [1, 0, 1]])
        return coo_matrix(self.z[0] * of_ratio + self.z[1] * of_wave)


PYTHON_FUNCTIONS = {
    "values": {"function": ratio},
    "gradient": {"function": ratio, "gradient": ratio_gradient},
    "hessian": {"function": ratio, "gradient": ratio_gradient, "hessian": ratio_hessian},
    "fgh": {"fgh": ratio_fgh},
}
KINDS = ["grey", "grey hessian", *(f"python {mode}" for mode in PYTHON_FUNCTIONS)]
KINDS += [f"compiled {mode}" for mode in ("values", "gradient", "hessian")]


def plant(kind="plain", library=None, price=1.0):
    model, (source, _, mode) = pyo.ConcreteModel(), kind.partition(" ")
    model.price = pyo.Param(mutable=True, initialize=price)
    model.a, model.b, model.c = pyo.Var(initialize=0), pyo.Var(bounds=(0.1, 5)), pyo.Var()
    model.ratio, model.wave = pyo.Var(), pyo.Var()
    a, b, c = model.a, model.b, model.c
    if source == "grey":
        model.box = ExternalGreyBoxBlock()
        process = ProcessWithHessians() if mode else Process()
        model.box.set_external_model(process, inputs=[a, b, c], outputs=[model.ratio, model.wave])
    else:
        if source == "python":
            model.f = pyo.ExternalFunction(**PYTHON_FUNCTIONS[mode])
        elif source == "compiled":
            model.f = pyo.ExternalFunction(library=library, function="ratio")
        share = a**2 / b if source == "plain" else model.f(a, mode, b)
        model.balance = pyo.Constraint(expr=a * b - pyo.exp(c) == 0)
        model.first = pyo.Constraint(expr=share - model.ratio == 0)
        model.second = pyo.Constraint(expr=pyo.sin(a + c) - model.wave == 0)
    model.limit = pyo.Constraint(expr=model.ratio + model.wave <= 1.5)
    squares = (a - 2) ** 2 + (b - 1) ** 2 + c**2
    model.cost = pyo.Objective(expr=squares + 0.1 * model.price * model.ratio + 0.2 * model.wave**2)
    return model


def plants(kind="plain", library=None, as_set=True, prices=(1.0, 3.0, 8.0)):
    """Plants that share their input b."""
    graph = ModelGraph()
    top = graph.add_node("top")
    top.b = pyo.Var(initialize=1)
    top.cost = pyo.Objective(expr=0.1 * top.b**2)
    if as_set:
        graph.add_scenarios("plant", plant(kind, library), {"price": prices}, {"b": top.b})
    else:
        for number, price in enumerate(prices):
            graph.link(graph.add_node(f"plant{number}", plant(kind, library, price)).b == top.b)
    return graph


class Chain(NLP):
    """min Σ (xᵢ − target)² with xᵢ · xᵢ₊₁ ≤ 1 and x ≥ 0.1, written against PyNumero's interface by hand."""

    def __init__(self, size, target, has_hessian=True):
        self.size, self.target, self.has_hessian = size, target, has_hessian

    def n_primals(self):
        return self.size

    def n_constraints(self):
        return self.size - 1

    def constraint_names(self):
        return [f"pair{place}" for place in range(self.size - 1)]

    def primals_lb(self):
        return np.full(self.size, 0.1)

    def primals_ub(self):
        return np.full(self.size, np.inf)

    def constraints_lb(self):
        return np.full(self.size - 1, -np.inf)

    def constraints_ub(self):
        return np.ones(self.size - 1)

    def init_primals(self):
        return np.full(self.size, 0.5)

    def set_primals(self, primals):
        self.x = primals

    def set_duals(self, duals):
        self.y = duals

    def set_obj_factor(self, factor):
        self.factor = factor

    def evaluate_objective(self):
        return ((self.x - self.target) ** 2).sum()

    def evaluate_grad_objective(self, out=None):
        return 2 * (self.x - self.target)

    def evaluate_constraints(self, out=None):
        return self.x[:-1] * self.x[1:]

    def evaluate_jacobian(self, out=None):
        return diags_array([self.x[1:], self.x[:-1]], offsets=[0, 1], shape=(self.size - 1, self.size))

    def evaluate_hessian_lag(self, out=None):
        if not self.has_hessian:
            raise NotImplementedError
        return diags_array([self.y, np.full(self.size, 2 * self.factor), self.y], offsets=[-1, 0, 1])


# A solve needs none of the interface's other methods.
Chain.__abstractmethods__ = frozenset()


def chains(kind, size=5, targets=(1.1, 1.2, 1.3)):
    """Chains whose first variables are those of a compiled node. `kind` is "plain", "exact" or "secant"."""
    graph = ModelGraph()
    top = graph.add_node("top")
    top.x = pyo.Var(initialize=1)
    top.cost = pyo.Objective(expr=(top.x - 0.7) ** 4)
    for number, target in enumerate(targets):
        if kind == "plain":
            node = graph.add_node(f"unit{number}")
            node.primals = x = pyo.Var(range(size), bounds=(0.1, None), initialize=0.5)
            node.constraints = pyo.Constraint(range(size - 1), rule=lambda _, i, x=x: x[i] * x[i + 1] <= 1)
            node.objective = pyo.Objective(expr=sum((item - target) ** 2 for item in x.values()))
        else:
            node = graph.add_nlp(f"unit{number}", Chain(size, target, kind == "exact"))
        graph.link(node.primals[0] - top.x == 0, name=f"tie{number}")
    return graph
