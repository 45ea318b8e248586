"""Lets SGLang start beside torch's CPU build. It imports torchvision for images, which these tests never send."""

import importlib.machinery
import sys
from unittest.mock import MagicMock

from transformers.utils import is_torchvision_available


class Absent:
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "torchvision" or name.endswith(".exact_gpu_image_preprocess"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        """It has no code."""


is_torchvision_available()  # so that transformers remembers the true answer
sys.meta_path.insert(0, Absent())
