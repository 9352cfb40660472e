"""Labelled images, and the data sets that supply them."""

from advbench.data.dataset import Dataset, Preprocessing, cached_split
from advbench.data.image_set import ArrayImages, ImageSet
from advbench.data.npz import read_npz, write_npz
from advbench.storage import data_folder

__all__ = [
    "ArrayImages",
    "Dataset",
    "ImageSet",
    "Preprocessing",
    "cached_split",
    "data_folder",
    "read_npz",
    "write_npz",
]
