"""Forms of `--model`."""

from advbench import Loader, hookimpl
from advbench_plugins.loaders.exported import is_exported, load_exported
from advbench_plugins.loaders.function import is_in_file, is_in_module, load_function
from advbench_plugins.loaders.robustbench_model import is_robustbench, load_robustbench
from advbench_plugins.loaders.timm_model import is_timm, load_timm
from advbench_plugins.loaders.transformers_model import is_transformers, load_transformers


# This lists them last in the registry, so that another plugin's PREFIX:NAME is not taken for a module's function.
@hookimpl(tryfirst=True)
def advbench_loaders() -> list[Loader]:
    return [
        Loader("file.py:function", is_in_file, load_function, "A function or class that returns the module"),
        Loader("file.pt2", is_exported, load_exported, "A model saved by torch.export"),
        Loader("timm:NAME", is_timm, load_timm, "A trained model of timm, with its own preprocessing", load_timm),
        Loader("robustbench:NAME", is_robustbench, load_robustbench, "A model of RobustBench's zoo", load_robustbench),
        Loader("hf:OWNER/NAME", is_transformers, load_transformers, "An image classifier of transformers"),
        Loader("package.module:function", is_in_module, load_function, "The same as file.py:function, but imported"),
    ]
