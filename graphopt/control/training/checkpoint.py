"""Where a training run stands, kept in a JSON file from which another run can go on."""

import hashlib
import time
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from ...errors import CheckpointError, ModelError
from ...io.atomic import staged, write_atomically
from ...io.versioned_json import JsonFormat, VersionedFile
from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..model.plant import plant_of
from ..model.problem import LONGEST_HORIZON, ControlProblem
from ..policy.controller import Controller
from ..policy.controller_file import ControllerFile, contents_of
from .network import Frame
from .observer_setup import ObserverSetup
from .sensed_network import has_memory
from .setup import Setup
from .training_graph import Training

LARGEST_FILE = 64 * 2**20  # in bytes: room for ten sets of the most weights that a network may have
# A crash loses at most about so many seconds. When the file is written has no effect on training.
_SECONDS_BETWEEN_WRITES = 5.0
# The number of random points at which two problems are compared.
_PROBES = 64


def _as_array(rows: Any) -> Floats:
    try:
        return np.array(rows, float)
    except TypeError, OverflowError:
        # Pydantic names the place of a ValueError, and lets other errors through.
        raise ValueError("this is not an array of numbers") from None


_Array = Annotated[Floats, PlainValidator(_as_array), PlainSerializer(lambda array: array.tolist())]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class Rounds(_Part):
    """What retraining has learnt. `safest` and `unproved` are weights."""

    guards: dict[Annotated[int, Field(ge=1, le=LONGEST_HORIZON)], _Array]
    margins: list[float] = Field(min_length=1)
    smoothed: int = Field(ge=0, le=100)
    safest: _Array | None
    unproved: _Array | None


class SavedState(_Part):
    """The weights to go on from, the best ones, and those at which the earlier trials ended."""

    weights: _Array
    best: _Array
    finalists: list[_Array]
    comparing: bool
    iteration: int = Field(ge=0)
    attempt: int = Field(ge=1)
    round: int = Field(ge=0)
    rounds: Rounds


class _SavedSetup(_Part):
    """A `Setup`, with its frame as three rows."""

    hidden: list[Annotated[int, Field(ge=1)]]
    frame: _Array
    steps: int = Field(ge=1, le=LONGEST_HORIZON)
    has_tail: bool
    starts: _Array
    weights: _Array
    n_training_starts: int = Field(ge=1)
    margin: float = Field(gt=0, le=1)

    @classmethod
    def of(cls, setup: Setup) -> _SavedSetup:
        changes: dict[str, Any] = {"hidden": list(setup.hidden), "frame": np.array(setup.frame)}
        return cls.model_construct(**vars(setup) | changes)

    def fits(self, problem: ControlProblem) -> bool:
        return (
            self.frame.shape == (3, len(problem.ports.observed))
            and self.weights.ndim == 1
            and self.starts.shape == (len(self.weights), len(problem.start_box.names))
            and self.n_training_starts <= len(self.weights)
            and all(np.isfinite(array).all() for array in (self.frame, self.starts, self.weights))
        )

    def restored(self) -> Setup:
        center, gain, bypassed = self.frame
        changes: dict[str, Any] = {"hidden": tuple(self.hidden), "frame": Frame(center, gain, bypassed != 0)}
        return Setup(**dict(self) | changes)


class _SavedObserverSetup(_Part):
    """An `ObserverSetup`."""

    first: ControllerFile
    features: _Array
    steps: int = Field(ge=1, le=LONGEST_HORIZON)
    starts: _Array
    n_training_starts: int = Field(ge=1)
    offset_price: float = Field(ge=0, allow_inf_nan=False)
    error_weight: float = Field(ge=0, allow_inf_nan=False)

    @classmethod
    def of(cls, setup: ObserverSetup) -> _SavedObserverSetup:
        changes: dict[str, Any] = {"first": ControllerFile.model_validate_json(setup.first.to_json())}
        return cls.model_construct(**vars(setup) | changes)

    def fits(self, problem: ControlProblem) -> bool:
        n_known = len(problem.sensed_ports.observed) + self.first.memory_size()
        return (
            self.first.memory_size() > len(problem.track)
            and self.first.bypass is not None
            and self.features.shape == (n_known + 1 - len(problem.track), n_known + 1)
            and self.starts.shape[1:] == (len(problem.start_box.names),)
            and self.n_training_starts <= len(self.starts)
            and all(np.isfinite(array).all() for array in (self.features, self.starts))
        )

    def restored(self) -> ObserverSetup:
        changes: dict[str, Any] = {"first": Controller(*contents_of(self.first)[:-1])}
        return ObserverSetup(**dict(self) | changes)


class _CheckpointFile(_Part, VersionedFile):
    format: Literal["graphopt-checkpoint-1"] = "graphopt-checkpoint-1"
    settings: dict[str, str]
    state: SavedState
    #: Only a run under terminal="auto", or with an observer, has one.
    setup: _SavedSetup | _SavedObserverSetup | None = None


def _saved(setup: Setup | ObserverSetup) -> _SavedSetup | _SavedObserverSetup:
    return _SavedSetup.of(setup) if isinstance(setup, Setup) else _SavedObserverSetup.of(setup)


def _sealed(members: bytes) -> bytes:
    """The object's other members follow their checksum, so that it can be checked before they are parsed."""
    return b'{"checksum":"%s",%s' % (hashlib.sha256(members).hexdigest().encode(), members)


def _unsealed(content: bytes) -> bytes | None:
    members = content.partition(b",")[2]
    return b"{" + members if content == _sealed(members) else None


_FORMAT = JsonFormat(
    "checkpoint",
    1,
    _CheckpointFile,
    most_bytes=LARGEST_FILE,
    # A number takes at least four bytes, as in "0.0,", so this refuses no file that training wrote.
    most_values=LARGEST_FILE // 4,
    made_by="graphopt train",
    unseal=_unsealed,
)


class Checkpoint:
    """The first rank alone touches the file. Making one is collective."""

    def __init__(
        self,
        path: Path,
        problem: ControlProblem,
        initial_states: Floats,
        comm: Communicator,
        **settings: object,
    ) -> None:
        self._path, self._problem, self._writes = path, problem, comm.rank == 0
        self._settings = {name: str(value) for name, value in settings.items()}
        self._settings |= _fingerprints(problem, initial_states)
        #: Both are None until there has been an iterate. A new run under "auto" sets its own setup.
        self.state, self.setup = comm.on_first_rank(self._read)
        self._written, self._due, self._has_warned = self.state, self._next_time(), False

    @staticmethod
    def _next_time() -> float:
        return time.monotonic() + _SECONDS_BETWEEN_WRITES

    def update(self, state: SavedState) -> None:
        self.state = state
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        """A full disk is no reason to give up the run."""
        if self._writes and self.state is not None and self.state is not self._written:
            try:
                setup = self.setup and _saved(self.setup)
                file = _CheckpointFile.model_construct(settings=self._settings, state=self.state, setup=setup)
                content = file.model_dump_json().encode()
                write_atomically(self._path, _sealed(content.removeprefix(b"{")))
                self._written = self.state
            except OSError as error:
                if not self._has_warned:
                    warnings.warn(f"Training goes on, but its checkpoint is behind: {error}", stacklevel=1)
                self._has_warned = True
        self._due = self._next_time()

    def discard(self) -> None:
        self._written = self.state
        if self._writes:
            self._path.unlink(missing_ok=True)

    def _read(self) -> tuple[SavedState | None, Setup | ObserverSetup | None]:
        if not self._path.exists():
            # A path that cannot be written should fail before the work.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with staged({self._path: b""}):
                return None, None
        try:
            file = _FORMAT.read(self._path)
        except ModelError as error:
            raise CheckpointError(str(error)) from None
        if isinstance(file.setup, _SavedObserverSetup) != has_memory(self._problem):
            raise CheckpointError(f"{self._path} is of a run that differs in its sensors")
        if (file.setup is not None) != (self._problem.terminal == "auto" or has_memory(self._problem)):
            advice = "" if file.setup else '. Resume it with terminal="none", or "lqr" if it was of that'
            raise CheckpointError(f"{self._path} is of a run that differs in its terminal{advice}")
        if others := [name for name, own in self._settings.items() if file.settings.get(name) != own]:
            raise CheckpointError(f"{self._path} is of a run that differs in its {' and '.join(others)}")
        if file.setup and not file.setup.fits(self._problem):
            raise self._misfit()
        return file.state, file.setup.restored() if file.setup else None

    def _misfit(self) -> CheckpointError:
        return CheckpointError(f"{self._path} holds arrays that do not fit this problem")

    def check_fits(self, training: Training) -> None:
        """Raise `CheckpointError` unless the saved weights and guards suit this network and its starts."""
        if self.state is not None and not self._fits(self.state, training):
            raise self._misfit()

    @staticmethod
    def _fits(state: SavedState, training: Training) -> bool:
        rounds = state.rounds
        optional = [weights for weights in (rounds.safest, rounds.unproved) if weights is not None]
        weights, guards = [state.weights, state.best, *state.finalists, *optional], rounds.guards.values()
        return (
            all(array.shape == (training.network.size,) for array in weights)
            and all(array.shape[1:] == training.initial_states.shape[1:] for array in guards)
            and all(np.isfinite(array).all() for array in [*weights, *guards])
        )


def _fingerprints(problem: ControlProblem, initial_states: Floats) -> dict[str, str]:
    """A problem's functions are known only by what they do, so one step is taken from random points."""
    generator = np.random.default_rng(0)
    box, ports, limits = problem.start_box, problem.ports, problem.limits
    now = generator.uniform(box.lower, box.upper, (_PROBES, len(box.lower)))[:, : box.signals.stop]
    scaled = ports.inputs.middle + generator.uniform(-0.5, 0.5, (_PROBES, len(ports.inputs)))
    with np.errstate(all="ignore"):
        step = plant_of(problem).step(now, ports.inputs.physical(scaled))
    bounds = limits.lower, limits.upper, ports.inputs.lower, ports.inputs.upper, ports.rate_limits
    scales = ports.observed.center, ports.observed.scale
    sensors = {}
    if problem.noise or problem.needs_observer:
        signals = box.schedule(initial_states[:1], _PROBES)[:, 0]
        readings = problem.sensors(now[:, : box.n_states], signals)
        targets = f"{dict(problem.track)} {problem.terminal == 'auto'}"
        sensors = {"sensors": _digest(signals, readings) + targets}
    return sensors | {
        "problem": _digest(problem.horizon, now, *step, *bounds, *scales, *problem.profiles.values()),
        "starts": _digest(initial_states),
    }


def _digest(*parts: Any) -> str:
    """In single precision, so that another machine's rounding does not count."""
    with np.errstate(all="ignore"):
        numbers = np.concatenate([np.ravel(part) for part in parts]).astype("<f4")
    return hashlib.sha256((np.nan_to_num(numbers) + 0).tobytes()).hexdigest()
