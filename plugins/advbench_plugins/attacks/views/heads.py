"""Pick out, from the operations of a call, the inner outputs that are shaped like logits."""

from collections.abc import Callable, Mapping

from torch import Tensor

from advbench_plugins.attacks.views.tape import Operation, Slot


def _width_of(values: Tensor) -> int:
    """The length of a tensor's rows of scores, or 0 if it is a picture or the like."""
    if values.ndim == 4 and values.shape[2:] == (1, 1):
        return values.shape[1]
    return values.shape[-1] if values.ndim in (2, 3) else 0


class Heads(list[Tensor]):
    """The outputs of the layers that make rows of `width` values. `widths` lists those of all rows, in order."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.widths: list[int] = []
        self._latest: Slot | None = None

    def note(
        self, operation: Operation, output: Tensor, inputs: Mapping[Slot, Tensor], only_rescales: Callable[[Slot], bool]
    ) -> None:
        """`inputs` are those that carry a gradient."""
        latest, self._latest = self._latest, None
        if width := _width_of(output):
            self.widths.append(width)
        if width != self.width:
            return
        sources = [_width_of(each) for each in inputs.values()]
        only_reshapes = operation.function.is_view and len(sources) == 1 and sources[0] and output.ndim != 3
        is_new = width not in sources and not only_reshapes
        goes_on = width in sources and latest and list(inputs) == [latest] and output.numel() == self[-1].numel()
        if goes_on and latest and only_rescales(latest):
            self.pop()
        elif not is_new:
            return
        self.append(output.reshape(-1, width).clone())
        self._latest = operation.outputs[0]
