"""Phase-shifted adversarial training. docs/phaseat.md lists our choices where the paper is silent."""
