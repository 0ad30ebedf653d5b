# Sourced by the other scripts, so that each works on a fresh machine.

# Installs a Debian package unless the command is there already.
need() {
  command -v "$1" >/dev/null && return
  install_package "$2"
}

install_package() {
  if ! command -v apt-get >/dev/null; then
    echo "Please install your system's equivalent of the Debian package $1." >&2
    exit 1
  fi
  local as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -q
  "${as_root[@]}" apt-get install -qy --no-install-recommends "$1"
}

make_bare_venv() {
  [ -x "$1/bin/pip" ] && return
  python3 -c 'import ensurepip' 2>/dev/null || install_package python3-venv
  python3 -m venv "$1"
}

# A venv with the release of torch that sageserve is developed on.
make_venv() {
  make_bare_venv "$1"
  "$1/bin/pip" install -q torch==2.13.0
}

need python3 python3
need "${JAVA_HOME:+$JAVA_HOME/bin/}java" default-jre-headless
