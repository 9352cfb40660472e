"""Labelled images, the data sets that supply them, and the safe reading of users' files."""

from advbench.data.dataset import Dataset, cached_split
from advbench.data.image_set import ArrayImages, ImageSet
from advbench.data.npz import npz_splits, read_npz, write_npz
from advbench.data.preprocessing import Preprocessing
from advbench.limits import MAX_CLASSES, MAX_IMAGE_PIXELS, check_expansion, opened_archive
from advbench.storage import data_folder
from advbench.weights import load_weights, read_checkpoint, read_weights

__all__ = [
    "MAX_CLASSES",
    "MAX_IMAGE_PIXELS",
    "ArrayImages",
    "Dataset",
    "ImageSet",
    "Preprocessing",
    "cached_split",
    "check_expansion",
    "data_folder",
    "load_weights",
    "npz_splits",
    "opened_archive",
    "read_checkpoint",
    "read_npz",
    "read_weights",
    "write_npz",
]
