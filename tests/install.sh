#!/bin/sh
# Installs the last commit as a wheel and from a git URL, each into a new environment, and trains the starter project.
set -eu
source=$(cd "$(dirname "$0")/.." && pwd)
python=python$(cat "$source/.python-version")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$source" clone
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone
rm -rf clone
for package in wheels/*.whl "git+file://$source"; do
    "$python" -m venv --clear environment
    environment/bin/pip install --quiet --constraint "$source/constraints.txt" "$package"
    rm -rf project
    environment/bin/skerry init project
    environment/bin/skerry train project/config.toml "$@"
    environment/bin/skerry dashboard project/runs --export report.html
    echo "$package works"
done
