"""The suites. Each is only a list of attacks, so they share results."""

from advbench import Suite, hookimpl
from advbench_plugins.corruptions import corrupt


@hookimpl
def advbench_suites() -> list[Suite]:
    whitebox = {"pgd_eot": "pgd_eot", "aa_eot": "aa_eot", "frequency": "frequency", "adaptive": "fast"}
    return [
        Suite("fast", ["fast"], "The budgeted search, on the model and each view"),
        Suite("whitebox", whitebox, "The PhaseAT paper's white-box columns, and the fast search as `adaptive`"),
        Suite("blackbox", ["transfer_vgg11", "transfer_resnet18", "square"], "Transfer and query attacks"),
        Suite("standard", ["autoattack"], "The reference AutoAttack, as RobustBench runs it"),
        Suite("radius", ["radius"], "The smallest break of each image, and so the accuracy at every radius"),
        Suite("corruptions", [], "Mean accuracy over 15 common corruptions at five severities", corrupt),
        Suite("fourier", ["sfa", "ssfa", "noise"], "One Fourier wave for all images, beside noise of the same size"),
    ]
