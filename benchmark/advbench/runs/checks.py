"""Meet now every error that can be met without training."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from advbench.base.errors import InputError, PluginError, require
from advbench.base.randomness import repeatably
from advbench.base.storage import cache_folder, read_tensor_record
from advbench.evaluation.attack import Search
from advbench.evaluation.evaluator import Evaluator
from advbench.leaderboard.boards import board_name, check_boards
from advbench.results.run_folder import keep_images_out_of_git
from advbench.runs.experiment import Experiment
from advbench.runs.model_cache import CachedTraining
from advbench.runs.trainings import surrogate_training
from advbench.training.checkpoint import UNFINISHED, is_trained, read_trained


def refuse_torchrun() -> None:
    require(
        "TORCHELASTIC_RUN_ID" not in os.environ,
        "Only `advbench train`, with no --executor, runs under torchrun. Train first, then go on without torchrun.",
    )


def check_writable(folder: Path, remedy: str = "Choose another --out.") -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"advbench")
    except OSError as error:
        raise InputError(f"Cannot write to {folder} ({error.strerror}). {remedy}") from None


def check_output(experiment: Experiment) -> None:
    out = experiment.workspace.out
    for folder in (out, out / "runs", out / "leaderboards"):
        check_writable(folder)
    keep_images_out_of_git(out)
    check_boards(
        out, [board_name(experiment.dataset.name, **experiment.test_of(each)) for each in experiment.recorded_threats]
    )


def check_for_training(experiment: Experiment) -> None:
    name = experiment.request.defense
    require(not experiment.wrapper, f"{name} only wraps a model, so there is nothing to train.")
    _check_settings(experiment, {name})
    _check_model(experiment)


def check_for_attack(experiment: Experiment) -> None:
    request, searches = experiment.request, experiment.searches
    _check_settings(experiment, {request.defense, *(search.attack.name for search in searches.values())})
    evaluator = _check_model(experiment)
    # A model that advbench trained takes the images and labels as they are.
    if request.model and request.clean_check and not experiment.model.folder:
        evaluator.check_clean()
    evaluator.check_threat(experiment.threats[0])
    applies = [_applies(experiment, evaluator, search) for search in searches.values()]
    require(
        any(applies) or bool(experiment.corrupt),
        f"None of {', '.join(searches)} applies to {experiment.title} under {experiment.threats[0]}. "
        "Choose other attacks.",
    )


def _check_model(experiment: Experiment) -> Evaluator:
    if experiment.request.model:
        return experiment.check()
    experiment.training.check()
    _check_cache(experiment.training)
    experiment.training.recover()
    test_set = experiment.test_set
    if not is_trained(experiment.training.folder):
        test_set.check_readable()
    try:
        return experiment.check()
    except InputError as error:
        # The options and the data are sound, so what is left to fail is this defense's own model.
        raise PluginError(str(error)) from error


def _check_settings(experiment: Experiment, in_use: set[str]) -> None:
    for owner in experiment.settings.keys() - in_use:
        raise InputError(f"--set for {owner} has no effect, because this command does not use {owner}.")


def _check_cache(training: CachedTraining) -> None:
    if is_trained(training.folder):
        read_trained(training.folder)
    elif (training.folder / UNFINISHED).exists():
        with suppress(FileNotFoundError):
            read_tensor_record(training.folder / UNFINISHED)
    if not is_trained(training.folder):
        check_writable(cache_folder(), "Set ADVBENCH_CACHE to a folder where trained models can be kept.")


def _applies(experiment: Experiment, evaluator: Evaluator, search: Search) -> bool:
    surrogate = None
    if experiment.request.surrogate and (given := experiment.surrogate(search)):
        surrogate = evaluator.surrogate(given.module)
    elif arch := search.attack.surrogate:
        try:
            training = surrogate_training(experiment.workspace, arch)
            training.check()
            with repeatably():
                surrogate = evaluator.surrogate(training.training.build_network())
        except InputError as error:
            raise InputError(f"No {arch} can be trained to transfer from. Give a --surrogate. {error}") from None
        _check_cache(training)
    return evaluator.applies(search, experiment.threats[0], surrogate)
