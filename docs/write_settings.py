"""Prints the settings page, from the types and docstrings in `skerry.config`."""

from itertools import groupby

from skerry.config import Config
from skerry.config.loading import described

OPENING = """\
# Settings

<!-- Written by `make docs` from the docstrings in src/skerry/config/. -->

Settings come from a TOML file, and a flag overrides any of them: `--rollout.group_size 16`. In Python, `skerry.train`
takes the file's path or a dict of the same shape.

- A flag's value is read as TOML, as in `--rollout.stop '["</answer>"]'`, unless the setting is text.
- A path in the file is relative to the file. A path in a flag is relative to the shell's working folder.
- An unknown key or a value of the wrong type is refused, with exit code 2."""


def print_heading(section: str) -> None:
    """Print a section's title, its class's docstring and the head of its table."""
    title = f"[{section}]" if section else "Top level"
    section_class = type(Config.model_fields[section].default) if section else Config
    summary = " ".join((section_class.__doc__ or "").split())
    print(f"\n## {title}\n\n{summary}\n")
    print("| Key | Default | Meaning |")
    print("|---|---|---|")


def main() -> None:
    print(OPENING)
    for section, settings in groupby(described(), key=lambda setting: setting[0].rpartition(".")[0]):
        print_heading(section)
        for key, default, meaning in settings:
            name = key.rpartition(".")[2]
            default_cell = f"`{default}`" if default else ""
            print(f"| `{name}` | {default_cell} | {meaning} |")


if __name__ == "__main__":
    main()
