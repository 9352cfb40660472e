"""Analyses explain models rather than score them. Each gives a table and a figure."""

from advbench.analysis.contract import Analysis
from advbench.analysis.execute import analyze, analyze_model
from advbench.analysis.findings import Findings
from advbench.analysis.specimen import Specimen

__all__ = ["Analysis", "Findings", "Specimen", "analyze", "analyze_model"]
