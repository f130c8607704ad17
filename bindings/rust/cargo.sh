# shellcheck shell=bash
# Sourced by lint and test: cargo, set up for this checkout and the build in BUILD_DIR.
# Crates come from Debian's packages, or from cargo's usual registry if CRATES=registry.
# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/lib/common.sh"
offer_help "$@"

"$root/scripts/install-packages" build rust
[[ -e $build/libcovey.so && -e $build/launcher/covey ]] || "$root/scripts/build"
export PKG_CONFIG_PATH=$build/meson-uninstalled LD_LIBRARY_PATH=$build CARGO_TARGET_DIR=$build/rust
PATH=$build/launcher:$PATH
cd "$root/bindings/rust"

sources=()
[[ ${CRATES-} == registry ]] || sources=(--config 'source.crates-io.replace-with="debian"'
    --config 'source.debian.directory="/usr/share/cargo/registry"')

cargo() { command cargo "$1" "${sources[@]}" "${@:2}"; }

# A lock file made from Debian's packages would break a later build from the registry.
work=$(mktemp -d)
[[ ! -e Cargo.lock ]] || mv Cargo.lock "$work/"
trap 'cd "$root/bindings/rust"; rm -f Cargo.lock; [[ ! -e $work/Cargo.lock ]] ||
    mv "$work/Cargo.lock" .; rm -rf "$work"' EXIT

crates=(--workspace)
has_toolkit() { command -v nvcc >/dev/null || [[ -d ${CUDA_HOME:-/usr/local/cuda} ]]; }
has_toolkit || crates+=(--exclude covey-cuda-sys)
