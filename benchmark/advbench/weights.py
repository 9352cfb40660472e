"""Read a user's checkpoint into a model, without running anything that is in it."""

from pathlib import Path

from safetensors.torch import load_file
from torch import nn


def load_weights(model: nn.Module, path: Path) -> None:
    model.load_state_dict(load_file(path))
