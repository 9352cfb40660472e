"""From a request to run records: what to train, what to attack, and what can be reused."""

from advbench.runs.execute import run, train
from advbench.runs.experiment import Experiment
from advbench.runs.planning import plan
from advbench.runs.request import Request

__all__ = ["Experiment", "Request", "plan", "run", "train"]
