#!/usr/bin/env bash
# Checks the format and lints everything, or only the given directories. Installs the tools that it needs.
#   scripts/lint.sh [DIRECTORY ...]
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

apt_install git clang-format-22 clang-tidy-22 shellcheck
scripts/pip.sh install --quiet mypy==2.5.0 ruff==0.17.8

# Files that are new and not yet added count too.
files=$(git ls-files --cached --others --exclude-standard -- "$@")
[[ -n $files ]] || die "no files in $*; name directories from the project's root, such as src/core"
failed=()

# check PATTERN COMMAND... runs the command on the files that match, if there are any.
check() {
  local file matches=()
  while IFS= read -r file; do
    if [[ -f $file ]]; then matches+=("$file"); fi
  done < <(grep --perl-regexp "$1" <<<"$files")
  ((${#matches[@]} > 0)) || return 0
  log_info "${*:2} (${#matches[@]} files)"
  "${@:2}" "${matches[@]}" || failed+=("$2")
}

check '\.(cpp|hpp|cu|cuh)$' clang-format-22 --dry-run --Werror
check '\.(sh|sbatch)$|^\.ci/run$' shellcheck --external-sources --source-path=SCRIPTDIR
check '\.py$' ruff check --quiet
check '\.py$' ruff format --diff --quiet
check '^(?!tests/).*\.py$' mypy
check '\.(md|cpp|hpp|cu|cuh|py|sh|cmake)$|CMakeLists' scripts/check_links.py
check '\.(cpp|cu)$' scripts/tidy.sh

((${#failed[@]} == 0)) || die "lint failed: ${failed[*]}"
log_info "lint passed"
