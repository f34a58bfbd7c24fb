#!/usr/bin/env bash
# Installs, builds and runs the tests. Arguments go to ctest.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

scripts/install.sh
scripts/build.sh -DRANKWISE_TESTS=ON
ctest --test-dir build --output-on-failure --no-tests=error --parallel "$(nproc)" "$@"
