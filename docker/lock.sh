#!/usr/bin/env bash
# Write docker/requirements.lock: all that `.[gpu]` needs on the image's Python, at the versions of requirements.txt.
# Packages that only the image has keep their locked versions, unless you pass --upgrade. Needs uv.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH
# backports-strenum 1.3 is for Python before 3.11. uv ignores such a bound, and the image's pip does not.
echo 'backports-strenum<1.3' | uv pip compile setup.cfg --extra gpu --constraints requirements.txt --constraints - \
    --python-version 3.12 --python-platform x86_64-manylinux_2_36 --no-python-downloads \
    --no-annotate --custom-compile-command 'bash docker/lock.sh' --quiet --output-file docker/requirements.lock "$@"
