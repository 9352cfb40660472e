"""Each model's e_high beside a baseline's, over seeds: python scripts/frequency_gap.py FREQUENCY_ERRORS.csv BASELINE"""

import sys

import pandas as pd
from scipy.stats import ttest_ind

path, baseline = sys.argv[1:]
table = pd.read_csv(path)
table["model"] = table["model"].str.replace(r" seed=\d+", "", regex=True)
for epoch, rows in table.groupby("epoch"):
    errors = dict(list(rows.groupby("model")["e_high"]))
    base = errors.pop(baseline)
    print(f"epoch {epoch}: {baseline} {base.mean():.3f}")
    for model, own in errors.items():
        low, high = ttest_ind(own, base, equal_var=False).confidence_interval()
        print(f"  {model!s}: {own.mean() - base.mean():+.3f} ({low:+.3f} to {high:+.3f})")
