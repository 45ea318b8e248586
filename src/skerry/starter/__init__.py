"""`skerry init`, and the files that it writes."""

import itertools
import random
from pathlib import Path

from skerry.errors import UsageError

TASKS = 600


def init(folder: Path) -> list[Path]:
    """Returns the files, the config first."""
    pairs = random.Random(0).sample(list(itertools.combinations(range(2, 50), 2)), TASKS)
    files = {folder / name: Path(__file__).with_name(name).read_text("utf-8") for name in ("config.toml", "reward.py")}
    files[folder / "tasks.csv"] = "prompt,answer\n" + "".join(f"What is {a} + {b}?,{a + b}\n" for a, b in pairs)
    try:
        if taken := next((path for path in files if path.exists()), None):
            raise UsageError(f"{taken} exists already, and would be overwritten. Give another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{folder}: {error.strerror}.") from None
    return list(files)
