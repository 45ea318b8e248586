"""Prints the settings page from the config's own types and docstrings."""

from itertools import groupby

from skerry.config.loading import described

OPENING = """\
# Settings

<!-- Written by `make docs` from src/skerry/config.py. -->

Settings come from a TOML file, and any of them can be overridden by a flag: `--rollout.group_size 16`. A flag's
value is read as TOML (`--rollout.stop '["</answer>"]'`) unless the setting is text. Paths in the file are relative
to the file, and paths in flags to the shell. `skerry.train` takes the file's path or a dict of the same shape.
An unknown key or a wrong type is refused with exit code 2."""

print(OPENING)
for section, settings in groupby(described(), lambda setting: setting[0].rpartition(".")[0]):
    print(f"\n## {f'[{section}]' if section else 'Top level'}\n\n| Key | Default | Meaning |\n|---|---|---|")
    for key, default, meaning in settings:
        print(f"| `{key.rpartition('.')[2]}` | {default and f'`{default}`'} | {meaning} |")
