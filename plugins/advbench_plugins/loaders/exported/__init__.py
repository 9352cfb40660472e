"""A `.pt2` file from `torch.export.save`.

`torch.export.load` is not used, because an archive can make it run code in many ways: it unpickles weights, constants
and sample inputs, loads compiled libraries, passes shape expressions to `eval`, imports the modules that a call
signature names, and executes guards and generated source. The graph itself is only a list of tensor operators.
"""

from pathlib import Path

from advbench import InputError, LoadedModel, Threat
from advbench_plugins.loaders.exported.archive import read_archive
from advbench_plugins.loaders.exported.model import Exported
from advbench_plugins.loaders.exported.program import Unsupported


def is_exported(spec: str) -> bool:
    return spec.lower().endswith(".pt2")


def load_exported(spec: str, _dataset: str, _threat: Threat) -> LoadedModel:
    path = Path(spec).expanduser()
    try:
        model = Exported(read_archive(path))
    except InputError:
        raise
    except Unsupported as error:
        raise InputError(f"{path} {error}. Export it again, or give the model as file.py:function.") from None
    except Exception as error:
        raise InputError(
            f"{path} is missing, damaged or not from torch.export.save ({type(error).__name__}: {str(error)[:500]}). "
            "Fetch or export it again."
        ) from error
    return LoadedModel(model, path.stem, "exported", weights_into=model.weights)
