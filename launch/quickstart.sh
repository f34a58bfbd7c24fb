#!/usr/bin/env bash
# On Debian or Ubuntu: installs, builds build/rankwise, fetches a small model and generates on two ranks.
#   launch/quickstart.sh [-p TEXT and other options of `rankwise generate`]
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

"$root/scripts/install.sh" >&2
"$root/scripts/build.sh" -DRANKWISE_QUICKSTART=ON rankwise >&2

(($# > 0)) || set -- -p "The capital of France is" -n 32
command=("$root/build/rankwise" generate HuggingFaceTB/SmolLM2-135M-Instruct --tp 2 "$@")
echo "+ ${command[*]@Q}" >&2
exec "${command[@]}"
