"""Training by stable-baselines3's PPO, with the projection between the agent and the plant."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import NDArray
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn
from torch import nn

from graphopt import ModelError

from .certificate import Certificate
from .policy import Policy
from .simulation import Simulator
from .synthesis import cost_to_go
from .tensors import polar, quadratic

#: The default number of simulated steps, over all the runs.
PPO_STEPS = 600_000
#: The agent's actions must have bounds.
LARGEST_CORRECTION = 10.0
#: So many runs go side by side, as one batch for the projection.
RUNS = 128
#: Each takes this many steps between PPO's updates.
STEPS_PER_UPDATE = 64
#: The agent looks about 50 steps ahead.
DISCOUNT = 0.98


class SafeEnvironment(VecEnv):
    """Runs side by side, in which whatever the agent does is projected before the plant sees it.

    The agent sees x/‖x‖ and answers as a `Policy`'s network does. With W the robust gain's undisturbed
    cost to go, the reward is log W(x) − log(the step's cost + W(x⁺)). It too ignores the state's size.
    """

    render_mode = None

    def __init__(self, certificate: Certificate, simulator: Simulator, runs: int = RUNS) -> None:
        system = certificate.system
        self._simulator, self._policy = simulator, Policy(certificate, nn.Identity())
        self._to_go = torch.tensor(cost_to_go(certificate))
        self._rng = np.random.default_rng(0)
        super().__init__(
            runs,
            Box(-1.0, 1.0, (system.states,)),
            Box(-LARGEST_CORRECTION, LARGEST_CORRECTION, (system.actions,)),
        )

    def seed(self, seed: int | None = None) -> list[int | None]:
        self._rng = np.random.default_rng(seed)
        return [seed] * self.num_envs

    def reset(self) -> NDArray[np.float32]:
        self._x, self._age = self._simulator.starts(self.num_envs, self._rng), 0
        return self._observed()

    def _observed(self) -> NDArray[np.float32]:
        return polar(self._x)[1].float().numpy()

    def step_async(self, actions: NDArray[Any]) -> None:
        self._corrections = torch.tensor(actions, dtype=torch.float64)

    def step_wait(self) -> VecEnvStepReturn:
        x = self._x
        length, direction = polar(x)
        u = length * self._policy.corrected(direction, self._corrections)
        self._x, self._age = self._simulator.advance_held(x, u), self._age + 1
        after = self._simulator.cost(x, u) + quadratic(self._x, self._to_go)
        # A state can die away to nothing, and then earns 0.
        rewards = (quadratic(x, self._to_go) / after).log().nan_to_num(0.0, 0.0, 0.0).numpy()
        if self._age < self._simulator.steps:
            return self._observed(), rewards, np.zeros(len(x), bool), [{} for _ in range(len(x))]
        endings = [{"terminal_observation": last, "TimeLimit.truncated": True} for last in self._observed()]
        return self.reset(), rewards, np.ones(len(x), bool), endings

    def close(self) -> None:
        pass

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        raise NotImplementedError("The runs are not separate environments")

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def train_ppo(
    certificate: Certificate,
    simulator: Simulator,
    steps: int = PPO_STEPS,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> Policy:
    """The mean action of an agent trained on at least `steps` steps of the plant.

    stable-baselines3 seeds the global generators of Python, NumPy and torch.
    """
    if steps < 1:
        raise ModelError(f"PPO needs at least one step, not {steps}")
    agent = PPO(
        "MlpPolicy",
        VecNormalize(SafeEnvironment(certificate, simulator), norm_obs=False, gamma=DISCOUNT),
        learning_rate=lambda left: 3e-3 * max(left, 0.0),
        n_steps=STEPS_PER_UPDATE,
        batch_size=1024,
        n_epochs=5,
        gamma=DISCOUNT,
        policy_kwargs={"log_std_init": -1.0, "activation_fn": nn.ReLU},
        seed=seed,
        device="cpu",
    )
    # The default logger leaves a folder among the temporary files.
    agent.set_logger(Logger(None, []))

    def report(*_: Any) -> bool:
        if progress:
            progress(min(agent.num_timesteps / steps, 1.0))
        return True

    agent.learn(steps, report)
    actor = agent.policy.mlp_extractor.policy_net, agent.policy.action_net
    return Policy(certificate, nn.Sequential(*actor, nn.Hardtanh(-LARGEST_CORRECTION, LARGEST_CORRECTION)))
