"""An exported program as an ordinary module, which takes a batch of any size."""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from advbench import InputError
from advbench_plugins.loaders.exported.archive import Archive
from advbench_plugins.loaders.exported.program import DTYPES, Program, Unsupported

NAME_FIELDS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
UNBOUNDED = 2**31


def _allowed_sizes(size: Mapping[str, Any], program: Mapping[str, Any]) -> tuple[int, int]:
    """The least and most that a dimension may be. Guards are Python code, so where there are any it is held fixed."""
    if "as_int" in size:
        return size["as_int"], size["as_int"]
    symbol = re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", size["as_expr"]["expr_str"])
    if not symbol or program.get("guards_code"):
        return (size["as_expr"]["hint"]["as_int"],) * 2
    bounds = program["range_constraints"][symbol[1]]
    # Export assumes that a free dimension is neither 0 nor 1.
    return max(2, bounds["min_val"] or 0), bounds["max_val"] or UNBOUNDED


def _logits_position(graph: Mapping[str, Any]) -> int:
    """Where the output named `logits` is among the flattened outputs, or else 0."""
    tree = json.loads(graph["module_call_graph"][0]["signature"]["out_spec"])[1]
    if tree["type"] == "collections.namedtuple":
        keys = graph["treespec_namedtuple_fields"][tree["context"]]["field_names"]
    else:
        keys = json.loads(tree["context"] or "null")
    if not isinstance(keys, list) or "logits" not in keys:
        return 0
    return sum(map(_leaves, tree["children_spec"][: keys.index("logits")]))


def _leaves(tree: Mapping[str, Any]) -> int:
    return 1 if tree["type"] is None else sum(map(_leaves, tree["children_spec"]))


class Exported(nn.Module):
    """`weights` has the state dict of the model that was exported."""

    def __init__(self, archive: Archive) -> None:
        super().__init__()
        graph = archive.program["graph_module"]
        self.program, self.weights = Program(graph["graph"]), nn.Module()
        # The graph is not code in a file, so it enters the model's identity this way.
        self.graph_digest = hashlib.sha256(json.dumps(graph).encode()).hexdigest()
        self.sources: list[str | None] = []
        inputs = []
        for spec in graph["signature"]["input_specs"]:
            [(kind, details)] = spec.items()
            self.sources.append(details[NAME_FIELDS[kind]] if kind in NAME_FIELDS else None)
            if kind in NAME_FIELDS:
                self._attach(details[NAME_FIELDS[kind]], archive.tensors, kind, details.get("persistent", False))
            elif kind == "user_input":
                inputs.append(graph["graph"]["tensor_values"][details["arg"]["as_tensor"]["name"]])
            elif kind != "constant_input":
                raise Unsupported(f"has an input of the kind {kind[:100]}")
        if len(inputs) != 1 or len(inputs[0]["sizes"]) != 4 or not DTYPES[inputs[0]["dtype"]].is_floating_point:
            raise Unsupported("does not take just one input, a batch of float images as N×C×H×W")
        self.input_type = DTYPES[inputs[0]["dtype"]]
        self.sizes = [_allowed_sizes(size, archive.program) for size in inputs[0]["sizes"]]
        self.examples = [size.get("as_int") or size["as_expr"]["hint"]["as_int"] for size in inputs[0]["sizes"]]
        outputs = [next(iter(spec)) for spec in graph["signature"]["output_specs"]]
        if set(outputs) - {"user_output", "user_input_mutation"}:
            raise Unsupported("changes its own state as it runs. Call model.eval() before exporting")
        self.position = outputs.index("user_output") + _logits_position(graph)
        self.vectorised = False
        self._examine()

    def _attach(self, name: str, tensors: Mapping[str, Tensor], kind: str, persistent: bool) -> None:
        *path, leaf = name.split(".")
        owner = self.weights
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        if kind == "parameter":
            owner.register_parameter(leaf, nn.Parameter(tensors[name], requires_grad=False))
        else:
            owner.register_buffer(leaf, tensors[name], persistent)

    def _run(self, images: Tensor) -> Tensor:
        # A constant input is already written into the graph, so what stands in its place is never read.
        inputs = [images if name is None else attrgetter(name)(self.weights) for name in self.sources]
        return self.program(images.device, *inputs)[self.position]

    def forward(self, images: Tensor) -> Tensor:
        if any(not low <= side <= high for side, (low, high) in zip(images.shape[1:], self.sizes[1:], strict=True)):
            raise InputError(
                f"The model was exported for images of shape {tuple(self.examples[1:])}, but these have "
                f"{tuple(images.shape[1:])}. Export it again for them."
            )
        count, (least, most) = len(images), self.sizes[0]
        remainder = count % most
        padding = images.new_zeros(max(0, least - remainder) if remainder or not count else 0, *images.shape[1:])
        padded = torch.cat([images, padding + 0.5]).to(self.input_type).contiguous()
        if self.vectorised and len(padded) > most:
            with warnings.catch_warnings(action="ignore"):
                return torch.vmap(self._run, randomness="error")(padded.unflatten(0, (-1, most))).flatten(0, 1)[:count]
        return torch.cat([self._run(part.clone()) for part in padded.split(most)])[:count]

    def _respond(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and a gradient, with the same draws each time if the model is random."""
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            logits = self(point := images.clone().requires_grad_())
            if not logits.requires_grad:
                return logits, torch.zeros_like(images)
            return logits.detach(), torch.autograd.grad(logits[:, 0].sum(), point, materialize_grads=True)[0]

    def _examine(self) -> None:
        """Padding and splitting a batch are sound only if no image's logits depend on its neighbours."""
        least, most = self.sizes[0]
        images = torch.rand(least + 1, *self.examples[1:], generator=torch.Generator().manual_seed(0))
        logits, gradient = self._respond(images)
        darkened = torch.cat([images[:1], images[1:] / 4])
        if not _agree(self._respond(darkened)[0][0], logits[0]):
            raise Unsupported("mixes the images of a batch, as BatchNorm does in training mode. Export it in eval mode")
        if least == most:
            # One call for all the fixed-size batches is far quicker than a loop, where the operators allow it.
            self.vectorised = True
            try:
                self.vectorised = all(map(_agree, self._respond(images), (logits, gradient)))
            except RuntimeError:
                self.vectorised = False


def _agree(result: Tensor, truth: Tensor) -> bool:
    result, truth = result.double().nan_to_num(0, 0, 0), truth.double().nan_to_num(0, 0, 0)
    return bool((result - truth).norm() <= 1e-4 * truth.norm())
