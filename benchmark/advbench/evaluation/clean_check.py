"""Before any attack: is a poor clean accuracy the model's, or a slip in how it was handed over?

Each check looks for another reading of the same model that does far better. A model that is merely bad has none.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from advbench.base.errors import InputError
from advbench.base.progress import say
from advbench.base.randomness import Randomness
from advbench.data.image_set import ImageSet
from advbench.evaluation.chunks import chunks_of
from advbench.evaluation.judge import Judge
from advbench.models.adapter import Adapted
from advbench.models.inspection import Inspection
from advbench.models.normalisation import NAMED
from advbench.threats.goal import ANY_WRONG_CLASS, predict

CHECKED_IMAGES = 256
FIRST_TRIED = 16
LEAST_GAIN = 0.1
OVERRIDE = "To score it as it is, give --no-clean-check, or clean_check=False."
NORMALISATIONS = {
    "ImageNet's mean and standard deviation": NAMED["imagenet"],
    "a mean and standard deviation of 0.5": ((0.5,), (0.5,)),
    "pixels from 0 to 255": ((0.0,), (1 / 255,)),
}


def _first_images(test_set: ImageSet, device: torch.device) -> tuple[Tensor, Tensor]:
    return test_set.batch(chunks_of(test_set, CHECKED_IMAGES)[0], device)


def _is_far_better(right: Tensor, before: Tensor) -> bool:
    """By a tenth of the images, and by a sign test at about 1 in 1,000."""
    won, lost = int((right & ~before).sum()), int((before & ~right).sum())
    return won - lost >= max(LEAST_GAIN * len(right), 3 * math.sqrt(won + lost), 1)


@torch.no_grad()
def choose_output(inspection: Inspection, test_set: ImageSet) -> None:
    """Of several outputs, read another than the first if that is far more often right, as in (features, logits)."""
    habits, size = inspection.habits, inspection.habits.most or len(inspection.images)
    adapted = Adapted(inspection.model, habits)
    inspection.meter.add(len(sample := inspection.images[: min(size, 2)]))
    if len(adapted.outputs(sample)) < 2:
        return
    images, labels = _first_images(test_set, inspection.images.device)
    outputs: list[Any] = list(zip(*map(adapted.outputs, images.split(size)), strict=False))
    right = {
        place: ANY_WRONG_CLASS.is_safe(predict(torch.cat(parts).float()), labels)
        for place, parts in enumerate(outputs)
        if parts[0] is not None and parts[0].shape[1] > labels.max().clamp_min(1) and parts[0].is_floating_point()
    }
    best, first = max(right, key=lambda place: int(right[place].sum()), default=habits.output), right.get(habits.output)
    fits_better = outputs[best][0].shape[1] == test_set.classes != inspection.logits.shape[1]
    if best != habits.output and (fits_better or (first is not None and _is_far_better(right[best], first))):
        say(f"Reading the model's output {best} (from 0) as its logits, which is right on {_share(right[best])}.")
        inspection.read_output(best)


def check_clean(judge: Judge, test_set: ImageSet, device: torch.device) -> None:
    images, labels = _first_images(test_set, device)
    randomness = Randomness.for_images(images, 0)
    logits = judge.logits(images, randomness)[0]
    predictions = predict(logits)
    right = judge.goal.is_right(predictions, labels)
    if fault := (
        _other_order(predictions, labels, right)
        or _other_normalisation(judge, images, labels, right)
        or _other_classes(predictions, right, logits.shape[1], test_set.classes)
    ):
        raise InputError(f"The model is right on {_share(right)} of the first {len(right)} images. {fault} {OVERRIDE}")


def _share(right: Tensor) -> str:
    return f"{right.double().mean():.0%}"


def _other_order(predictions: Tensor, labels: Tensor, right: Tensor) -> str:
    """Pairs of a label and an output that keep to each other. One image of each pair is spent on finding it."""
    wanted, given = labels.tolist(), predictions.tolist()
    by_label, by_output = Counter(wanted), Counter(given)
    pairs = {
        label: output
        for (label, output), count in sorted(Counter(zip(wanted, given, strict=True)).items())
        if label != output and count > 1 and count > 0.5 * max(by_label[label], by_output[output])
    }
    moved = torch.tensor([pairs.get(label, label) for label in wanted], device=labels.device)
    better, counted = ANY_WRONG_CLASS.is_safe(predictions, moved) | (right & (moved == labels)), torch.ones_like(right)
    counted[[wanted.index(label) for label in pairs]] = False
    if len(pairs) < 2 or better.double().mean() < 0.5 or not _is_far_better(better[counted], right[counted]):
        return ""
    as_text = sorted(range(max(wanted) + 1), key=str)
    if all(as_text.index(label) == output for label, output in pairs.items()):
        remedy = "It learnt the class folders in the order of text (0, 1, 10, 11, 2, …), as torchvision's ImageFolder "
        remedy += "reads them. List the folders in that order in a classes.txt beside them."
    else:
        shown = ", ".join(f"{label} → {output}" for label, output in list(pairs.items())[:12])
        remedy = f"Its classes are numbered otherwise (label → output: {shown}). Renumber the labels or the outputs."
    return f"With the classes in another order it would be right on {_share(better)}. {remedy}"


def _other_normalisation(judge: Judge, images: Tensor, labels: Tensor, right: Tensor) -> str:
    def right_with(mean: Sequence[float], spread: Sequence[float], rows: Tensor | slice) -> Tensor:
        shift, scale = (images.new_tensor(values).view(-1, 1, 1) for values in (mean, spread))
        with suppress(InputError):
            logits = judge.logits((images[rows] - shift) / scale, Randomness.for_images(images[rows], 0))
            return judge.goal.is_right(predict(logits[0]), labels[rows])
        # A model that refuses pixels outside [0, 1] wants no normalisation.
        return torch.zeros_like(right[rows])

    if not _is_far_better(torch.ones_like(right), right):
        return ""
    own = images.mean((0, 2, 3)).tolist(), images.std((0, 2, 3)).clamp_min(1e-3).tolist()
    known = {"the data set's own mean and standard deviation": own, **NORMALISATIONS}
    fitting = {name: pair for name, pair in known.items() if len(pair[0]) in (1, images.shape[1])}
    # A few of the mistakes show whether all the images are worth trying.
    mistakes = (~right).nonzero()[:FIRST_TRIED, 0]
    mended = {name: right_with(*pair, mistakes).double().mean() for name, pair in fitting.items()}
    tried = {name: right_with(*fitting[name], slice(None)) for name in fitting if mended[name] >= 0.25}
    name = max(tried, key=lambda each: int(tried[each].sum()), default="")
    if not name or tried[name].double().mean() < 0.4 or not _is_far_better(tried[name], right):
        return ""
    return (
        f"Given {name}, it is right on {_share(tried[name])}, so its normalisation seems to be left out. "
        "Give the values that it was trained with as --normalize, or normalize=, so that eps is measured in pixels."
    )


def _other_classes(predictions: Tensor, right: Tensor, outputs: int, classes: int) -> str:
    outside = predictions >= classes
    if len(right) < 8 or outputs < 2 * classes or outside.double().mean() < 0.4 or right.double().mean() > 0.1:
        return ""
    return (
        f"It has {outputs:,} outputs, and {_share(outside)} of its predictions lie past the {classes:,} classes of the "
        "labels. It seems to have other classes than this data set, or to return features. Return only the logits of "
        "these classes, in the labels' order."
    )
