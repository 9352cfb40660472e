"""A plugin of defenses that leave each process's state, early and at the end, in the current folder."""

import os
from dataclasses import replace

import torch
from safetensors.torch import save_file

import advbench
from advbench_plugins.defenses.awp import AWP
from advbench_plugins.defenses.nuat import NuAT
from advbench_plugins.defenses.phaseat.defense import PhaseAT


class Spy(advbench.Defense):
    def step(self, model, batch, update):
        super().step(model, batch, update)
        if batch.index == 31 or (batch.index == 7 and batch.progress < 0.1):
            state = model.state_dict() | dict(model.named_buffers()) | {"images": batch.images}
            state = {name: tensor.contiguous() for name, tensor in state.items()}
            save_file(state, f"{self.name}-{'early' if batch.index == 7 else 'last'}-{os.environ.get('RANK', 'alone')}")


class SpiedPhaseAT(Spy, PhaseAT):
    name = "spied_phaseat"
    frequencies: int = 1000


class SteadyAWP(Spy, AWP):
    """With no random draws, any number of processes must take the same steps."""

    name = "steady_awp"

    def attack(self, model, batch):
        return batch.images


class SteadyNuAT(Spy, NuAT):
    name = "steady_nuat"

    def loss(self, model, batch):
        penalty = self.penalty(model(batch.images), model(batch.images.flip(3)), 0.1)
        return advbench.Defense.loss(self, model, batch) + penalty


class DivergesOnOneRank(advbench.Defense):
    name = "diverges"

    def loss(self, model, batch):
        images = batch.images * (torch.nan if os.environ["RANK"] == "1" else 1)
        return super().loss(model, replace(batch, images=images))


class CrashesOnOneRank(advbench.Defense):
    name = "crashes"

    def loss(self, model, batch):
        if os.environ["RANK"] == "1":
            raise OSError("the disk is gone")
        return super().loss(model, batch)


@advbench.hookimpl
def advbench_defenses():
    return [SpiedPhaseAT, SteadyAWP, SteadyNuAT, DivergesOnOneRank, CrashesOnOneRank]


@advbench.hookimpl
def advbench_recipes():
    return [advbench.Recipe("ranks", epochs=3, batch_size=32, lr=0.05)]
