"""What each flag tells a reader."""

_MEANINGS = {
    "randomized": "The model is random. Accuracies are expected values over draws that no attack saw.",
    "masked-gradients": "The model's gradients are zero or misleading, so attacks that only follow them are too weak.",
    "rugged": "The model is far from linear within the ball, so the search added restarts and gradient-free queries.",
    "escalated": "The search had reason to doubt its usual effort on this model, and went on to search harder.",
    "finite-differences": "Gradients estimated from the model's outputs broke images that its own gradients did not.",
    "radius-by-radius": "Following gradients gave radii that were too large, so the search was run at each radius.",
    "labels-only": "Gradients and scores missed breaks that certainly exist, so the model was attacked by its labels.",
    "unreliable": "The search had no grip on this model, so the figure is only an upper bound and has no rank. "
    "Supply the network itself, a view of it, or a surrogate.",
    "batch-dependent": "An image's outputs depend a little on the rest of its batch, so each was classified alone.",
    "nan-gradients": "Some gradients were not finite, so attacks that only follow them are too weak.",
    "nan-logits": "The model gave NaN for some images, which count as wrong.",
    "saturated-outputs": "The model gives probabilities, labels or tied values, so attacks looked for its logits.",
    "catastrophic-overfitting": "In training, robustness to one step rose as robustness to many steps collapsed.",
    "extra-data": "Training mixed in images from outside the data set's training split.",
    "test-in-training": "Some of the test images are training images too, so the accuracies may be too high.",
    "generated": "These corruptions were generated here, so the figures do not compare with those on a published set.",
    "custom-attack-options": "The figure rests on attacks whose options are not the defaults.",
    "disputed": "Somebody brought adversarial images that beat the attacks on record. Worst includes them.",
    "other-version": "This row met another version of {} than the newest on this board.",
    "mixed-versions": "This row met older versions of {} as well as the newest on this board.",
}


def meaning(flag: str) -> str:
    kind, _, subject = flag.partition(":")
    return _MEANINGS.get(kind, "Raised by a plugin.").format(subject)
