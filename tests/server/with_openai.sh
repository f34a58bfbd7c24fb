#!/usr/bin/env bash
# Runs Python from the project's root with the official OpenAI client, which it installs if need be.
# shellcheck source=../../scripts/common.sh
source scripts/common.sh

scripts/pip.sh install --quiet openai==3.77.0
exec .deps/tools/bin/python "$@"
