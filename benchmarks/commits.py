"""The source of an earlier commit, for benchmarks that compare this checkout with it."""

import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def unpack(commit: str, parent: Path) -> Path:
    """A folder in `parent` that holds the commit's `src`. It is kept, so that its loops are compiled only once."""
    digest = subprocess.check_output(["git", "rev-parse", "--short", commit], cwd=ROOT, text=True).strip()
    folder = parent / digest
    if not folder.exists():
        with tempfile.NamedTemporaryFile(suffix=".tar") as archive:
            subprocess.run(["git", "archive", "--output", archive.name, digest, "src"], cwd=ROOT, check=True)
            shutil.unpack_archive(archive.name, folder)
    return folder
