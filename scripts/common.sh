# shellcheck shell=bash
# Sourced by the scripts of this directory, which then run in the project's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH=$PWD/.deps/tools/bin:$PATH:/usr/local/bin

log_info() { printf 'rankwise: %s\n' "$*" >&2; }

die() {
  log_info "$@"
  exit 1
}

has_command() { command -v "$1" >/dev/null; }

# Installs the given Debian packages that are missing. Needs root only if some are.
apt_install() {
  has_command apt-get ||
    die "this is not Debian or Ubuntu; docs/getting-started/install.md shows how to build with the equivalents of: $*"
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query --show --showformat='${db:Status-Status} ' "$package" 2>/dev/null) =~ (^| )installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  log_info "installing ${missing[*]}"
  if ((EUID != 0)); then
    as_root=(sudo)
    sudo true 2>/dev/null || die "that needs root, and sudo is missing or denied. Ask an administrator to run
    apt-get install ${missing[*]}
or build without root, as docs/getting-started/install.md shows"
  fi
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  # An unrelated broken apt source must not fail the installation.
  "${apt[@]}" update || log_info "some package lists could not be updated"
  "${apt[@]}" install --yes --no-install-recommends "${missing[@]}"
}
