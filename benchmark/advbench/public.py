"""The names that `advbench` offers. docs/api.md lists each one."""

# ruff: noqa: F401

from advbench.analysis.analyzed_model import AnalyzedModel
from advbench.analysis.execute import analyze, analyze_model
from advbench.analysis.findings import Findings
from advbench.base.errors import require
from advbench.base.limits import MAX_CLASSES, MAX_IMAGE_PIXELS, check_expansion, opened_archive
from advbench.base.numbers import format_eps
from advbench.base.progress import say, tracking
from advbench.base.randomness import Randomness
from advbench.base.storage import data_folder
from advbench.data.corruptions import Corruptions
from advbench.data.dataset import Dataset, cached_split
from advbench.data.image_set import ArrayImages, ImageSet
from advbench.data.npz import npz_splits, read_npz
from advbench.data.preprocessing import Preprocessing
from advbench.evaluation.ascent_on_target import ascend_on
from advbench.evaluation.attack import Attack, Suite, as_attack
from advbench.evaluation.target import Oracle, Target
from advbench.evidence.dispute import Ruling, judge
from advbench.evidence.merging import Merged, merge
from advbench.evidence.stored import adversarial_images
from advbench.evidence.verification import Verification, verify
from advbench.leaderboard.board_file import read_board
from advbench.leaderboard.comparison import Comparison, compare
from advbench.leaderboard.withdrawal import withdraw
from advbench.models.layers import trace_layers
from advbench.models.readout import log_if_probabilities
from advbench.models.views import StandIn, View, replace_module
from advbench.models.weights import load_weights, read_checkpoint, read_weights
from advbench.plugins.analysis import Analysis
from advbench.plugins.loader import LoadedModel, Loader
from advbench.plugins.preset import Preset
from advbench.plugins.registry import Registry
from advbench.plugins.user_files import import_file
from advbench.publishing.publication import Published, publish
from advbench.results.statistics import interval
from advbench.runs.config import read_config
from advbench.runs.evaluate import Report, evaluate
from advbench.runs.execute import run, train
from advbench.runs.request import Request
from advbench.threats.ascent import Ascent, BestIterate, LossAndGradient, Rule, ascend, steps_of
from advbench.threats.goal import Goal, cross_entropy, margin, predict
from advbench.threats.threat import Ball, Threat, per_image
from advbench.training.batch import Batch
from advbench.training.defense import Defense, Update, perturb
from advbench.training.network import Architecture, Network
from advbench.training.observer import Epoch, Observer
from advbench.training.ranks import mean_across_ranks, whole_batch
from advbench.training.recipe import Recipe, step_schedule
