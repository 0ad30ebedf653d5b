"""Stands in for a worker as the JVM's child, since the real one is forked elsewhere.

The JVM needs a live child, a line on its output and a socket to connect to. The engine opens that
socket, and learns that the JVM has given up on a worker when this process vanishes.

This runs as a bare script (`python -I -S`), once for each worker, so it imports next to nothing.
"""

import _socket
import os
import sys

if __name__ == "__main__":
    engine = _socket.socket(_socket.AF_UNIX)
    engine.connect(sys.argv[1])
    worker_socket = sys.argv[sys.argv.index("--sock-name") + 1]
    # The JVM starts us in the staged model's folder, whose name tells the engine the model.
    engine.sendall(os.fsencode(f"{worker_socket}\0{os.path.basename(os.getcwd())}\0"))
    if engine.recv(1):
        print(f"[PID]{os.getpid()}\nTorch worker started.", flush=True)
        engine.recv(1)
