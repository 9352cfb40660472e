"""Run pyautoattack directly, and keep its per-image verdicts so that tuning need not wait for it again."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from pyautoattack import AutoAttack
from torch import Tensor, nn

import advbench
from cases import timed

STORE = user_cache_path("advbench") / "references"
WHITEBOX = ("apgd-ce", "apgd-dlr", "apgd-t", "fab-t")


@dataclass
class Measurement:
    robust: list[bool]
    passes: float
    seconds: float

    @property
    def accuracy(self) -> float:
        return 100 * sum(self.robust) / len(self.robust)

    def __str__(self) -> str:
        return f"{self.accuracy:.1f}% / {self.passes:,.0f} / {self.seconds:.3g} s"


@contextmanager
def counting_passes(model: nn.Module) -> Iterator[list[int]]:
    """Yield a one-item list that holds the number of images sent forward or backward through the model."""
    total = [0]

    def add(tensor: Tensor) -> None:
        total[0] += len(tensor)

    def on_forward(_module: nn.Module, _inputs: Any, logits: Tensor) -> None:
        add(logits)
        if logits.requires_grad:
            logits.register_hook(add)

    handle = model.register_forward_hook(on_forward)
    try:
        yield total
    finally:
        handle.remove()


def measure(
    attack: Callable[[], Tensor], model: nn.Module, images: Tensor, labels: Tensor, *, with_scoring: bool = False
) -> Measurement:
    """Time `attack()`, which returns adversarial images, and score them. The scoring costs only `with_scoring`."""

    @torch.no_grad()
    def score(adversarial: Tensor) -> list[bool]:
        predictions = torch.cat([model(batch).argmax(1) for batch in torch.cat([images, adversarial]).split(250)])
        return (predictions.view(2, -1) == labels).all(0).tolist()

    with counting_passes(model) as total:
        # The copy to the host waits for the device.
        seconds, adversarial = timed(lambda: attack().cpu())
        passes = total[0]
        scoring_seconds, robust = timed(lambda: score(adversarial.to(images.device)))
    passes, seconds = (total[0], seconds + scoring_seconds) if with_scoring else (passes, seconds)
    return Measurement(robust, passes / len(images), seconds)


def measure_ours(evaluate: Callable[[], advbench.Report]) -> tuple[Measurement, list[str]]:
    """Time a call of advbench.evaluate, from loading the plugins to the report. Returns its flags too."""
    seconds, report = timed(evaluate)
    return Measurement((report.scores > 0.5).tolist(), report.passes, seconds), report.flags


def autoattack(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    norm: str,
    eps: float,
    attacks: Sequence[str] | None = None,
    *,
    fresh: bool = False,
) -> Measurement:
    """The standard version or, given `attacks`, those with one restart each. `fresh` ignores the store."""
    digest = hashlib.sha256(repr((norm, eps, attacks)).encode())
    for tensor in (*model.state_dict().values(), images, labels):
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    stored = Path(STORE, digest.hexdigest()[:20] + ".json")
    if stored.exists() and not fresh:
        return Measurement(**json.loads(stored.read_text()))

    version = {"version": "custom", "attacks": list(attacks)} if attacks else {"version": "standard"}
    library = AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0, device=images.device, **version)
    library.apgd.n_restarts = library.apgd_targeted.n_restarts = library.fab.n_restarts = 1
    result = measure(lambda: library.run_standard_evaluation(images, labels)[0], model, images, labels)
    STORE.mkdir(parents=True, exist_ok=True)
    stored.write_text(json.dumps(asdict(result)))
    return result
