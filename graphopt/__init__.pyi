from .compile.callbacks.dense_layer import DenseLayer as DenseLayer
from .compile.expressions.extra_functions import LookupTable as LookupTable
from .compile.expressions.extra_functions import atan2 as atan2
from .compile.expressions.extra_functions import maximum as maximum
from .compile.expressions.extra_functions import minimum as minimum
from .errors import CheckpointError as CheckpointError
from .errors import EvaluationError as EvaluationError
from .errors import GraphoptError as GraphoptError
from .errors import InfeasibleError as InfeasibleError
from .errors import LimitError as LimitError
from .errors import ModelError as ModelError
from .errors import NoControllerError as NoControllerError
from .errors import SolveError as SolveError
from .errors import UnboundedError as UnboundedError
from .graph import ModelGraph as ModelGraph
from .graph import Progress as Progress
from .graph import Scenarios as Scenarios
from .graph import Solution as Solution
from .graph import Topology as Topology
from .graph.binding.bound_graph import BoundGraph as BoundGraph

__version__: str
from .graph.preparation import prepare_kernels as prepare_kernels
