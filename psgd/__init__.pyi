# Read by type checkers, and by lazy_loader at run time, which takes only relative imports.
from . import optim as optim
from .analysis.reports.reporting import report as report
from .analysis.sweeps.results import Sweep as Sweep
from .analysis.sweeps.results import load_sweep as load_sweep
from .analysis.sweeps.running import sweep as sweep
from .analysis.theory.findings import theory as theory
from .core.problem import Problem as Problem
from .core.rule import Arrival as Arrival
from .core.rule import Rule as Rule
from .core.rule import Update as Update
from .errors import Diverged as Diverged
from .errors import InputError as InputError
from .errors import Interrupted as Interrupted
from .errors import PsgdError as PsgdError
from .errors import ReplayMismatch as ReplayMismatch
from .errors import RunFailed as RunFailed
from .pytorch.problem import TorchProblem as TorchProblem
from .runs.run import Run as Run
from .runs.run import load_run as load_run
from .training.replaying import replay as replay
from .training.train import train as train

__version__: str
