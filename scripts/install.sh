#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that the build and the tests need. CMake installs the C++ libraries and CUDA.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

for program in "${CXX:-g++}" cmake; do
  has_command "$program" ||
    die "$program is not on PATH; docs/getting-started/install.md shows how to get GCC 16 and CMake 4.4"
done
apt_install ninja-build pkg-config ca-certificates python3 python3-venv iproute2 \
  libopenmpi-dev openmpi-bin libpmix-dev libhwloc-dev libpcre2-dev libutf8proc-dev libxxhash-dev libcurl4-openssl-dev \
  libssl-dev libopenblas0-pthread libboost-context-dev
