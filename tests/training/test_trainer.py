"""The training loop: what it computes, what it keeps, and how it stops and resumes."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from advbench import Defense, InputError, Observer, Recipe, TrainingError
from advbench.base.storage import read_tensors
from advbench.data.image_set import ArrayImages
from advbench.runs.model_cache import CachedTraining
from advbench.training import passes, trainer
from advbench.training.batches import Batches, crop_and_mirror
from advbench.training.checkpoint import read_trained
from advbench.training.trainer import Trainer, train
from support import threat_of
from toy_training import CPU, TRAININGS, defense, same_weights, toy_images, toy_training


def trained(training, folder, *observers):
    return train(training, CPU, folder / "checkpoint", [Observer("test", see) for see in observers])


def stop_in_epoch(number):
    def see(_title, epoch, _model):
        if epoch.number == number:
            raise KeyboardInterrupt

    return see


def keeping(snapshots):
    return lambda _title, _epoch, model: snapshots.append(copy.deepcopy(model.state_dict()))


def untimed(history):
    return [replace(epoch, seconds=0) for epoch in history]


def assert_resumes_exactly(training, folder):
    whole, seen = trained(training, folder / "whole"), []
    with pytest.raises(KeyboardInterrupt):
        trained(training, folder, stop_in_epoch(3))
    torch.manual_seed(1)
    resumed = trained(training, folder, keeping(seen))
    assert len(seen) == 1
    assert same_weights(whole.weights, resumed.weights)
    assert untimed(whole.history) == untimed(resumed.history)
    return whole


@pytest.mark.parametrize("name", TRAININGS)
def test_a_resumed_training_equals_an_uninterrupted_one(name, tmp_path):
    whole = assert_resumes_exactly(toy_training(name), tmp_path)
    assert whole.history[-1].attacked == (name != "normal")


def test_resuming_with_every_option_of_a_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "choose_speedups", lambda *_: ("bfloat16",))
    options = {"average": 0.9, "validation": 16, "cycle_momentum": True, "nesterov": True, "padding": "reflect"}
    assert_resumes_exactly(toy_training("phaseat", extra=toy_images(20, seed=1), **options), tmp_path)


def test_the_seed_decides_the_weights_and_the_global_generator_is_left_alone(tmp_path):
    before = torch.get_rng_state()
    first, second = (trained(toy_training("fbf", seed=seed, epochs=1), tmp_path / str(seed)) for seed in (0, 1))
    assert not same_weights(first.weights, second.weights)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", TRAININGS[1:])
def test_training_under_l2_learns(name, tmp_path):
    training = toy_training(name, threat=threat_of("l2", 0.5), epochs=6, lr=0.1, augment=False)
    assert trained(training, tmp_path).history[-1].many_steps > 0.7


class Recorded(Defense):
    """Keeps the weights before each step, the gradients, and the weights after it."""

    def step(self, model, batch, update):
        before = copy.deepcopy(model.state_dict())
        super().step(model, batch, update)
        gradients = {name: weight.grad.clone() for name, weight in model.named_parameters()}
        vars(Recorded)["steps"].append((before, gradients, copy.deepcopy(model.state_dict()), batch))


@pytest.fixture
def steps(monkeypatch):
    monkeypatch.setattr(Recorded, "steps", [], raising=False)
    return Recorded.steps


def test_steps_are_sgd_with_momentum_and_decay(steps, tmp_path):
    trained(toy_training(Recorded(), lr=0.1, weight_decay=0.01, cycle_momentum=True), tmp_path)
    velocity = {}
    assert len(steps) == 12
    for step, (before, gradients, after, _) in enumerate(steps):
        height = 1 - abs((step + 0.5) / 6 - 1)
        for name, gradient in gradients.items():
            velocity[name] = (0.9 - 0.1 * height) * velocity.get(name, 0) + gradient + 0.01 * before[name]
            torch.testing.assert_close(after[name], before[name] - 0.1 * height * velocity[name])


def test_the_averaged_weights_are_returned_with_their_buffers(steps, tmp_path):
    weights = trained(toy_training(Recorded(), average=0.4), tmp_path).weights
    for name in ("body.0.weight", "body.1.running_var"):
        expected = steps[0][0][name]
        for step, (_, _, after, _) in enumerate(steps):
            decay = min(0.4, (step + 1) / (step + 10))
            expected = decay * expected + (1 - decay) * after[name]
        torch.testing.assert_close(weights[name], expected)
        assert not torch.allclose(weights[name], steps[-1][2][name])


class GoesWrong(Defense):
    """Learns the right labels for a third of training, and then wrong ones."""

    def loss(self, model, batch):
        return super().loss(model, batch if batch.progress < 1 / 3 else replace(batch, labels=(batch.labels + 1) % 3))


def test_validation_keeps_the_most_robust_epoch_even_across_a_resume(tmp_path):
    training, snapshots = toy_training(GoesWrong(), validation=16, batch_size=8, schedule=((0, 1),), augment=False), []
    trained(training, tmp_path / "seen", keeping(snapshots))
    weights, history, *_ = assert_resumes_exactly(training, tmp_path)
    assert history[0].many_steps > max(epoch.many_steps for epoch in history[1:])
    assert same_weights(weights, snapshots[0])


def test_validation_images_are_never_trained_on(steps):
    learner = Trainer(toy_training(Recorded(), validation=16, augment=False), CPU)
    learner.take_steps(lambda _: None)
    seen = torch.cat([batch.images for *_, batch in steps] + [learner.monitored.batch(range(16))[0]])
    assert len(seen) == len(seen.unique(dim=0)) == 64


def test_too_large_a_validation_split_is_refused():
    with pytest.raises(InputError, match=r"recipe\.validation"):
        CachedTraining(toy_training("fbf", validation=64), {}, Path()).check()


class Diverges(Defense):
    def loss(self, model, batch):
        return super().loss(model, batch) * (torch.nan if batch.progress > 0.8 else 1)


def test_a_nan_loss_stops_training_and_keeps_the_last_good_epoch(tmp_path):
    with pytest.raises(TrainingError, match=r"NaN.* epoch 3.*last good epoch"):
        trained(toy_training(Diverges()), tmp_path)
    tensors, record = read_tensors(tmp_path / "checkpoint")
    assert len(record["history"]) == 2
    assert all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize("name", ["nuat", "phaseat", "awp"])
def test_a_huge_rate_is_a_training_error_and_nothing_is_cached(name):
    cached = CachedTraining(toy_training(name, lr=1e30), {"arch": "toy"}, Path())
    with pytest.raises(TrainingError, match="lower rate"):
        cached.obtain(CPU, [])
    assert not list(cached.folder.glob("*.safetensors"))


def test_epoch_weights_come_from_one_training_or_from_a_repeat_of_it():
    first, second = (CachedTraining(toy_training("phaseat"), {"arch": arch}, Path()) for arch in ("fresh", "cached"))
    seen = []
    observers = [Observer("test", keeping(seen))]
    paths = first.epoch_weights(CPU, observers)
    weights, _ = read_trained(first.obtain(CPU, observers))
    assert first.epoch_weights(CPU, observers) == paths
    assert len(paths) == len(seen) == 3
    assert same_weights(weights, seen[-1])
    second.obtain(CPU, [])
    for found in (paths, second.epoch_weights(CPU, [])):
        assert all(same_weights(read_tensors(path)[0], each) for path, each in zip(found, seen, strict=True))


@pytest.mark.parametrize("padding", ["constant", "reflect"])
def test_augmentation_gives_every_shift_and_mirror_image_and_nothing_else(padding):
    image = torch.randint(1, 256, (1, 3, 16, 24), dtype=torch.uint8)
    padded = torch.nn.functional.pad(image.float(), (2,) * 4, mode=padding).byte()
    crops = torch.cat([padded[..., top : top + 16, left : left + 24] for top in range(5) for left in range(5)])
    found = crop_and_mirror(image.expand(600, -1, -1, -1), padding).unique(dim=0)
    assert torch.equal(found, torch.cat([crops, crops.flip(3)]).unique(dim=0))


@pytest.mark.parametrize(("ranks", "share"), [(1, 0.25), (2, 0.25), (3, 0.6), (4, 0.01)])
def test_ranks_share_out_each_batch_and_extra_images_take_their_share(ranks, share):
    pixels = torch.zeros(60, 1, 8, 8, dtype=torch.uint8)
    images, extra = ArrayImages(pixels, torch.arange(60), 60), ArrayImages(pixels[:9], -1 - torch.arange(9), 60)
    batches = Batches(images, extra, Recipe("test", batch_size=12, extra_share=share), True, CPU)
    whole = torch.stack([labels for _, labels, _ in batches.epoch(0)])
    parts = torch.stack(
        [torch.stack([labels for _, labels, _ in batches.epoch(0, rank, ranks)]) for rank in range(ranks)]
    )
    assert torch.equal(torch.cat(list(parts), 1).sort().values, whole.sort().values)
    assert (whole < 0).sum(1).tolist() == [{0.25: 3, 0.6: 8, 0.01: 1}[share]] * 5
    assert whole[whole >= 0].bincount().max() == 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append((operation.overloadpacket.__name__, args))
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", TRAININGS)
def test_no_step_reads_a_value_back_from_the_device(name, monkeypatch):
    learner = Trainer(toy_training(name, average=0.9, extra=toy_images(20), batch_size=32, epochs=1), CPU)
    for method in ("tolist", "numpy", "cpu"):
        monkeypatch.setattr(torch.Tensor, method, None)
    with Operations() as operations:
        learner.take_steps(lambda _: None)
    names = {name for name, _ in operations.seen}
    assert "convolution_backward" in names
    assert not names & {"_local_scalar_dense", "nonzero", "equal", "masked_select", "lift_fresh", "_linalg_svd"}


def test_bfloat16_reaches_the_body_only_and_does_not_outlast_the_epoch(monkeypatch):
    monkeypatch.setattr(trainer, "choose_speedups", lambda *_: ("bfloat16",))
    learner = Trainer(toy_training("fbf"), CPU)
    with Operations() as operations:
        learner.take_steps(lambda _: None)
    types = {(name, args[0].dtype) for name, args in operations.seen if name in ("convolution", "addmm")}
    assert types == {("convolution", torch.bfloat16), ("addmm", torch.float32)}
    assert "forward" not in vars(learner.model.body)


@pytest.mark.parametrize("name", ["fbf", "trades"])
def test_the_blocked_stem_changes_no_weight(name, tmp_path, monkeypatch):
    training = toy_training(name, epochs=1)
    blocked = trained(training, tmp_path / "blocked")
    assert "blocked-stem" in blocked.speedups
    monkeypatch.setattr(trainer, "choose_speedups", lambda *_: ())
    torch.testing.assert_close(blocked.weights, trained(training, tmp_path).weights, atol=1e-4, rtol=0)


def test_only_long_trainings_are_compiled(monkeypatch):
    monkeypatch.setattr(passes, "can_compile", lambda _: True)
    network = toy_training("fbf").build_network()
    assert passes.choose_speedups(network, 10**6, CPU) == ("blocked-stem",)
    assert passes.FastPasses(passes.choose_speedups(network, 10**12, CPU)).speedups == ("compile",)


def test_a_compiled_attack_computes_no_weight_gradients_and_training_is_unchanged(tmp_path, monkeypatch):
    training = toy_training(defense("fbf"), epochs=1)
    eager = trained(training, tmp_path / "eager")
    monkeypatch.setattr(trainer, "choose_speedups", lambda *_: ("compile",))
    wanted = []

    def backend(graph, inputs):
        wanted.append(sum(tensor.requires_grad for tensor in inputs))
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    assert same_weights(trained(training, tmp_path).weights, eager.weights)
    assert wanted == [1, 4], "one graph for the images' gradient, and one for the body's four weights"


def test_a_machine_with_no_compiler_trains_all_the_same(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(passes.COMPILING_PAYS_FROM_MULTIPLY_ADDS, "cpu", 0)
    monkeypatch.setattr(passes, "can_compile", passes.can_compile.__wrapped__)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (str(tmp_path / "no-such-compiler"),))
    assert trained(toy_training("fbf", epochs=1), tmp_path).speedups == ("blocked-stem",)
    assert "without torch.compile" in capsys.readouterr().err
