"""Cut the bundled `fashion-mini` from Fashion-MNIST's four original files: python scripts/cut_fashion_mini.py FOLDER"""

import gzip
import sys
from pathlib import Path

import numpy as np

from advbench.data.npz import write_npz
from advbench_plugins.datasets import FASHION_MINI


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    for split, prefix, count in (("train", "train", 8000), ("test", "t10k", 1000)):
        images = read_idx(source / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(source / f"{prefix}-labels-idx1-ubyte.gz", 8)
        write_npz(FASHION_MINI / f"{split}.npz", images[:count], labels[:count])
