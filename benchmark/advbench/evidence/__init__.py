"""Other people's runs and images: check them, dispute a row with them, merge them. Nothing in them is ever run."""

from advbench.evidence.dispute import Ruling, judge
from advbench.evidence.merging import Merged, merge
from advbench.evidence.verification import Verification, verify

__all__ = ["Merged", "Ruling", "Verification", "judge", "merge", "verify"]
