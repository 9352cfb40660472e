"""The contract of a view."""

import torch
from torch import nn

from advbench.base.digests import tensor_digest
from advbench.base.randomness import repeatably
from advbench.models.views import View, build_views
from advbench.testing.tiny_problem import expect, logits_of, tiny_images


def check_view(view: View, model: nn.Module) -> None:
    """`model` takes `tiny_images()`, and holds a module of class `view.of`, as `defense.wrap(tiny_network())` does."""
    images, _ = tiny_images().batch(range(4))
    before, weights = logits_of(model, images), tensor_digest(model.state_dict())
    with repeatably():
        built = build_views(model, [view])
    expect(built, f"View {view.name!r} does not fit this model, which holds no {view.of.__name__}.")
    with torch.enable_grad():
        logits = logits_of(built[view.name][0], images.requires_grad_())
        expect(logits.shape == before.shape, f"View {view.name!r} must give logits of the model's shape.")
        gradient = (
            torch.autograd.grad(logits[:, 0].sum(), images, allow_unused=True)[0] if logits.requires_grad else None
        )
    useful = gradient is not None and gradient.isfinite().all() and gradient.any()
    expect(useful, f"View {view.name!r} must give a finite gradient that is not zero. That is what a view is for.")
    unchanged = weights == tensor_digest(model.state_dict()) and torch.equal(before, logits_of(model, images))
    expect(unchanged, f"View {view.name!r} changed the real model. Build a new module, or change a copy.")
