import qfleet_core.errors

from .results.exporting import export as export
from .results.playing import play as play
from .results.policies import load_policy as load_policy
from .results.policies import make_env as make_env
from .results.reporting import report as report
from .results.scoring import Scores as Scores
from .results.scoring import evaluate as evaluate
from .runs.control import read_status as read_status
from .runs.control import scale as scale
from .runs.control import stop as stop
from .runs.status import Status as Status
from .studies.seeds import train_seeds as train_seeds
from .tabular.solving import policy_iteration as policy_iteration
from .tabular.solving import solve as solve
from .tabular.solving import value_iteration as value_iteration
from .training.rehearsal import check as check
from .training.train import train as train

BadInputError = qfleet_core.errors.BadInputError
TrainingError = qfleet_core.errors.TrainingError
