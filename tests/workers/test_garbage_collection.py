"""Freezing the objects of heavy imports."""

import subprocess
import sys

import pytest


def test_a_process_that_froze_tritons_objects_ends_in_silence():
    pytest.importorskip("triton")
    program = "import skerry.workers.garbage_collection as g\ng.owns_process = True\nwith g.importing(): import triton"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""
