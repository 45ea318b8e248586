"""Lets SGLang start without torchvision, which it needs only for images, and without its compiled kernels."""

import importlib.machinery
import sys
from unittest.mock import MagicMock

import numpy as np
import torch
from transformers.utils import is_torchvision_available


def random_bits(seeds, positions, columns):
    """In place of the one kernel that has no plain form: the hash behind seeded sampling."""
    rows = (np.random.default_rng(key) for key in zip(seeds.tolist(), positions.tolist(), strict=True))
    return torch.from_numpy(np.stack([row.integers(2**32, size=len(columns)) for row in rows]))


class Absent:
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "torchvision" or name.endswith((".exact_gpu_image_preprocess", ".murmur_hash")):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, murmur_hash32=random_bits)

    def exec_module(self, module):
        """It has no code."""


is_torchvision_available()  # so that transformers remembers the true answer
sys.meta_path.insert(0, Absent())
