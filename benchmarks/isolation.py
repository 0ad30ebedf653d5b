"""Namespaces that keep the servers away from the machine's network and its other processes.

The incumbent listens on every interface with its management API open, and it takes any TorchServe
process that it can see for its own.
"""

import os
import signal
import subprocess
import sys

from benchmarks.plan import HERE

_OUTER = "BENCHMARKS_OUTER_NETWORK"
_NAME_SERVERS = "/etc/resolv.conf"


def _network():
    return os.readlink("/proc/self/ns/net")


def is_inside():
    return os.environ.get(_OUTER, _network()) != _network()


def enter():
    """Start this command again inside. When it ends, the kernel ends all that it has started."""
    as_root = ["--map-root-user"] if os.geteuid() else []
    unshare = ["unshare", *as_root, "--net", "--pid", "--mount", "--mount-proc", "--kill-child"]
    environment = os.environ | {_OUTER: _network(), "PYTHONPATH": str(HERE.parent)}
    os.execvpe(
        "unshare", [*unshare, sys.executable, "-m", "benchmarks", *sys.argv[1:]], environment
    )


def settle_in():
    """Make the new namespaces ready for servers."""
    # A namespace's first process ignores the signals that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # HAProxy connects to the name servers that this file lists. Only our namespace sees it empty.
    if os.path.exists(_NAME_SERVERS):
        subprocess.run(["mount", "--bind", os.devnull, _NAME_SERVERS], check=True)
