"""The whole study: fit, tune and train on one period, and score on another."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from graphopt import ModelError, SolveError

from .bound import least_energy
from .first_order import FirstOrder, fit_first_order
from .identification import fit_plant, free_run_errors, plant_errors
from .limits import Limits
from .planning import MPC, tune_mpc
from .plant import Plant
from .policy import Policy, train_policy
from .records import DAY, DRIVERS, HORIZON, Record
from .simulation import Run, Season
from .thermostat import Thermostat, tune_thermostat

LEADS = {"15 min": 1, "3 h": HORIZON, "24 h": DAY}
THERMOSTAT, PREDICTIVE, PROJECTED, UNPROJECTED = "thermostat", "MPC", "projected policy", "policy alone"
BOUND = "bound on any controller"
#: The stages of `compare` besides the policy's updates, for a progress bar.
OTHER_STAGES = 5
#: The projection allows this many times the first-order model's RMS error. That model underrates the sun,
#: so with the exact band it would force heating on the mornings of days that turn out too warm.
TOLERATED_ERRORS = 3.0


@dataclass(frozen=True, eq=False)
class Comparison:
    """This holds the study's data, its fitted controllers, and their runs on the test period."""

    logs: Record
    test: Season
    model: FirstOrder
    thermostat: Thermostat
    mpc: MPC
    policy: Policy
    runs: dict[str, Run]
    #: No controller that is as comfortable as the thermostat uses less than this on the test period.
    #: It is NaN, with a warning, if its LP fails.
    least_energy: float

    @property
    def plant(self) -> Plant:
        return self.test.plant

    def scores(self) -> pd.DataFrame:
        """By controller: energy in kWh, the percentage saved on the thermostat, and K·h outside the band."""
        rows = {
            name: [run.energy, run.too_cold, run.too_warm, run.discomfort] for name, run in self.runs.items()
        }
        rows[BOUND] = [self.least_energy, math.nan, math.nan, self.runs[THERMOSTAT].discomfort]
        table = pd.DataFrame.from_dict(
            rows, "index", columns=["energy", "too cold", "too warm", "discomfort"]
        )
        table.insert(1, "saving", 100 * (1 - table["energy"] / (self.runs[THERMOSTAT].energy or math.nan)))
        return table.rename_axis("controller")

    def model_errors(self) -> pd.DataFrame:
        """RMS indoor errors in K, by model and lead. Empty if the test period has no logs."""
        record, limits, leads = self.test.record, self.test.limits, list(LEADS.values())
        if not record.stretches():
            return pd.DataFrame()
        rows = {
            "plant": [
                *plant_errors(self.plant, record, limits, leads),
                *free_run_errors(self.plant, record, limits),
            ],
            "first order": [*self.model.errors(record, limits, leads), math.nan, math.nan],
        }
        return pd.DataFrame.from_dict(rows, "index", columns=[*LEADS, "free run", "heat error"])


def compare(
    logs: Record,
    weather: Record,
    *,
    limits: Limits | None = None,
    model: FirstOrder | None = None,
    comfort_price: float = 1.0,
    updates: int = 400,
    seed: int = 0,
    on_progress: Callable[[str], None] = lambda stage: None,
) -> Comparison:
    """Fits, tunes and trains on `logs` alone, and then runs each controller through `weather`.

    Args:
        model: The first-order model, which is fitted to the logs by default.
        comfort_price: The hours of heating at full power that one K·h outside the band is worth to the
            thermostat and to MPC. The policy is trained to be as comfortable as that thermostat.
        on_progress: Called with a stage's name after each update, and before each of the `OTHER_STAGES`.
    """
    if not 0 < comfort_price < math.inf:
        raise ModelError(f"The comfort price must be positive and finite, not {comfort_price}")
    if updates < 0 or not 0 <= seed < 2**63:
        raise ModelError(f"The updates and the seed must be from 0 to 2**63, not {updates} and {seed}")
    for name in DRIVERS:
        if name in logs and name not in weather:
            raise ModelError(f"{weather.name} has no column '{name}', though {logs.name} has")
    # The logs say nothing about the effect of a driver that they lack.
    weather = Record(
        weather.name, weather.table.drop(columns=[d for d in DRIVERS if d not in logs], errors="ignore")
    )
    limits = limits or Limits()

    on_progress("Fitting the models")
    plant = fit_plant(logs, limits)
    model = model or fit_first_order(logs, limits)
    for record in logs, weather:
        model.drift(record)  # a column that is missing should fail before the training
    training, test = Season(plant, logs, limits), Season(plant, weather, limits)
    price = comfort_price * training.full_power

    on_progress("Tuning the thermostat")
    thermostat = tune_thermostat(training, price, seed=seed)
    on_progress("Tuning MPC")
    mpc = tune_mpc(model, training, price)
    policy = train_policy(
        model,
        training,
        price,
        updates=updates,
        seed=seed,
        tolerance=TOLERATED_ERRORS * np.array(model.errors(logs, limits, range(1, HORIZON + 1))),
        as_comfortable_as=training.run(thermostat.controller(training)),
        on_update=lambda: on_progress("Training the policy"),
    )

    on_progress("Testing")
    runs = {
        THERMOSTAT: test.run(thermostat.controller(test)),
        PREDICTIVE: test.run(mpc.controller(test)),
        PROJECTED: test.run(policy.controller(test)),
        UNPROJECTED: test.run(policy.controller(test, projected=False)),
    }
    on_progress("Bounding the energy")
    try:
        bound = least_energy(test, runs[THERMOSTAT].discomfort)
    except SolveError as error:
        warnings.warn(str(error), stacklevel=2)
        bound = math.nan
    return Comparison(logs, test, model, thermostat, mpc, policy, runs, bound)
