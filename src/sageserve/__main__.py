"""`python -m sageserve` is `serve`, under a name that no other package can overwrite."""

import os
import sys

if __name__ == "__main__":
    if sys.path[0] == os.getcwd():  # `-m` adds the working folder, which could hide our imports.
        del sys.path[0]

    from sageserve.entrypoint import main

    main()
