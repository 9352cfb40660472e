import sys

from torch import Tensor

from advbench import Attack, Randomness, Target, Threat
from advbench_plugins.attacks.apgd import targeted_dlr
from advbench_plugins.attacks.square import Square

LIBRARY_NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}


class Standard(Attack):
    """The standard version of AutoAttack, run by pyautoattack: APGD-CE, APGD-T, FAB-T and Square."""

    name = "autoattack"
    ranks = True
    chunk_size = 1000

    def serves(self, threat: Threat) -> bool:
        return threat.norm in LIBRARY_NORMS

    def __call__(
        self, target: Target, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        from pyautoattack import AutoAttack

        plain, queries = target.at("plain"), 0

        def model(points: Tensor) -> Tensor:
            nonlocal queries
            queries += len(points)
            # An image that survives everything takes about 7,900 forward passes.
            target.progress(min(0.99, queries / (7900 * len(images))))
            return plain(points).float()

        norm = LIBRARY_NORMS[threat.norm]
        library = AutoAttack(
            model, norm=norm, eps=threat.eps, seed=target.seed, device=images.device, version="standard"
        )
        # The library only warns when there are too few classes for nine targets or for its loss, and then fails.
        targeted = library.apgd_targeted
        targeted.n_target_classes = library.fab.n_target_classes = min(9, target.classes - 1)
        if target.classes < 4:
            targeted.dlr_loss_targeted = lambda logits, true: targeted_dlr(
                target.goal, logits[None], true, targeted.y_target
            )
        own_square = norm != "Linf" and not _library_can_tile(*images.shape[2:])
        if own_square:
            library.attacks_to_run.remove("square")
        tracer = sys.gettrace()
        try:
            found, _ = library.run_standard_evaluation(images, labels)
        finally:
            # One of its checks switches off debuggers and coverage.
            sys.settrace(tracer)
        # NaN gradients make it return NaN images.
        found = threat.repaired(found, images)
        if own_square:
            rows = (found == images).flatten(1).all(1)
            found[rows] = Square()(target.oracle(), images[rows], labels[rows], threat, randomness[rows])
        return found


def _library_can_tile(height: int, width: int) -> bool:
    """Whether the first pattern of the library's L2 Square fits the image. Where it does not, the library fails."""
    side, offset = height // 5, height % 5 // 2
    return side not in (0, 2) and all(offset <= length % side for length in (height, width))
