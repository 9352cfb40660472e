import os

import pytest
import torch

# Tests run in two processes, and threads that wait for each other on a busy machine are slower than one.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# An export registers a fake CUDA device. Were autograd started after that, it would refuse every later fork.
torch.ones((), requires_grad=True).backward()


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """No test reads or fills the user's caches, or writes into the checkout."""
    monkeypatch.setenv("ADVBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ADVBENCH_DATA", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
