"""Contract checks for a plugin's author to call from pytest. Each raises AssertionError, and says what to mend.

They use a tiny network and made-up images, so they take about a second and need no data.
"""

from advbench.testing.attacks import check_attack
from advbench.testing.defenses import check_defense
from advbench.testing.plugin import check_plugin
from advbench.testing.tiny_problem import tiny_images, tiny_network
from advbench.testing.views import check_view

__all__ = ["check_attack", "check_defense", "check_plugin", "check_view", "tiny_images", "tiny_network"]
