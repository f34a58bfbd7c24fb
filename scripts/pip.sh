#!/usr/bin/env bash
# Runs pip in the virtual environment .deps/tools, which it creates on first use.
#   scripts/pip.sh ARGUMENT ...
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

[[ -x .deps/tools/bin/pip ]] || python3 -m venv .deps/tools
exec .deps/tools/bin/python -m pip --disable-pip-version-check "$@"
