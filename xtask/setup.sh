#!/bin/sh
# Installs the parts of Rust's tooling that Debian does not have. xtask runs this when one is missing.
#
#   setup.sh component NAME     adds a component, such as clippy, to the toolchain
#   setup.sh target NAME CACHE  makes it possible to build for a target
#   setup.sh cargo-deny DIR     puts cargo-deny into DIR/bin
set -eu
# rustup picks the toolchain by the folder that it runs in.
cd "$(dirname "$0")/.."

CARGO_DENY=0.19.0

say() {
	echo "xtask: $*" >&2
}

# from_conda PACKAGE=VERSION DIR
from_conda() {
	micromamba create --quiet --yes --no-deps --always-copy --override-channels \
		--channel=conda-forge --prefix "$2" "$1" >&2
}

# Leaves the toolchain with the target's standard library, or else with the source to build that from.
add_target() {
	rustlib=$(rustc --print sysroot)/lib/rustlib
	version=$(rustc --version | cut -d ' ' -f 2)
	# Without this mark, every build would wait for rustup to fail again.
	gave_up=$2/no-rustup-targets-$version
	[ ! -d "$rustlib/$1" ] || return 0
	if [ ! -e "$gave_up" ]; then
		say "installing Rust's $1 target"
		rustup target add "$1" && [ -d "$rustlib/$1" ] && return
		say "rustup cannot add it, so its standard library will be built from source"
	fi
	if [ ! -d "$rustlib/src/rust/library" ]; then
		source=$2/rust-src-$version
		rm -rf "$source"
		if ! from_conda "rust-src=$version" "$source"; then
			say "Rust's $1 target comes from rustup, or else from micromamba; make one of them work"
			exit 1
		fi
		mkdir -p "$rustlib/src"
		ln -sfn "$source/lib/rustlib/src/rust" "$rustlib/src/rust"
	fi
	touch "$gave_up"
}

# conda-forge's build takes seconds to get, and compiling it takes minutes.
add_cargo_deny() {
	say "installing cargo-deny $CARGO_DENY"
	if command -v micromamba >/dev/null && from_conda "cargo-deny=$CARGO_DENY" "$1"; then
		return
	fi
	cargo install --locked --debug --root "$1" "cargo-deny@$CARGO_DENY"
}

case ${1-}:$# in
component:2)
	say "installing Rust's $2"
	rustup component add "$2"
	;;
target:3) add_target "$2" "$3" ;;
cargo-deny:2) add_cargo_deny "$2" ;;
*)
	echo "usage: $0 component NAME | target NAME CACHE | cargo-deny DIR" >&2
	exit 2
	;;
esac
