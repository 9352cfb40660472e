"""Run pyautoattack directly, and keep its per-image verdicts so that tuning need not wait for it again."""

import hashlib
import json
import time
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from platformdirs import user_cache_path
from pyautoattack import AutoAttack

STORE = user_cache_path("advbench") / "references"
WHITEBOX = ("apgd-ce", "apgd-dlr", "apgd-t", "fab-t")


@dataclass
class Measurement:
    robust: list[bool]
    passes: float
    seconds: float

    @property
    def accuracy(self):
        return 100 * sum(self.robust) / len(self.robust)

    def __str__(self):
        return f"{self.accuracy:.1f}% / {self.passes:,.0f} / {self.seconds:.3g} s"


@contextmanager
def counting_passes(model):
    """Yield a one-item list that holds the number of images sent forward or backward through the model."""
    total = [0]

    def add(tensor):
        total[0] += len(tensor)

    def on_forward(_module, _inputs, logits):
        add(logits)
        if logits.requires_grad:
            logits.register_hook(add)

    handle = model.register_forward_hook(on_forward)
    try:
        yield total
    finally:
        handle.remove()


def measure(attack, model, images, labels):
    """Time `attack()`, which returns adversarial images, and score them."""
    with counting_passes(model) as total:
        start = time.perf_counter()
        adversarial = attack()
        if images.is_cuda:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    with torch.no_grad():
        robust = (model(adversarial).argmax(1) == labels) & (model(images).argmax(1) == labels)
    return Measurement(robust.tolist(), total[0] / len(images), seconds)


def measure_ours(evaluate):
    """Time a call of advbench.evaluate, from loading the plugins to the report. Returns its flags too."""
    start = time.perf_counter()
    report = evaluate()
    seconds = time.perf_counter() - start
    return Measurement((report.scores > 0.5).tolist(), report.passes, seconds), report.flags


def autoattack(model, images, labels, norm, eps, attacks=None, *, fresh=False):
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
