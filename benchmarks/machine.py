"""A line that says where figures were measured."""

import os
import platform
import re
import subprocess
from pathlib import Path

import psutil

from benchmarks.environments import SHARED


def describe():
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    java = subprocess.run(["java", "-version"], capture_output=True, text=True, check=True)
    return ", ".join(
        [
            f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}",
            f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
            f"Linux {platform.release().partition('-')[0]}",
            f"Python {platform.python_version()}",
            SHARED[0].replace("==", " ") + " on the CPU",
            "Java " + java.stderr.partition('version "')[2].partition('"')[0],
        ]
    )
