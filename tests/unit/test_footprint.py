"""Counting the pages that real processes share."""

import subprocess
import sys

from sageserve.config.settings import MIB
from sageserve.system.memory import Footprint

# A fork server, a template with 100 MiB, and a worker and its daemon, which the first adopts.
FAMILY = """
import os, sys, time
from sageserve.system import processes

def orphan():
    if os.fork():
        return False
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
    return True

processes.adopt_orphans()
if not os.fork():
    processes.mark_descendants()
    weights, template = b"x" * 100 * 2**20, os.getpid()
    if orphan():
        processes.mark_descendants()
        worker = os.getpid()
        if orphan():
            print(template, worker, os.getpid(), flush=True)
sys.stdin.read()
"""


def test_a_templates_pages_count_once_even_before_its_worker_is_reported():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FAMILY], **pipes) as server:
        template, worker, daemon = map(int, server.stdout.readline().split())
        templates = {template: template}
        footprint = Footprint(templates)
        assert 95 * MIB < footprint.of_workers([template, worker]) < 130 * MIB
        templates[worker] = template
        assert 95 * MIB < footprint.of_workers([template, worker, daemon]) < 130 * MIB
        assert Footprint().of_workers([template, worker]) > 190 * MIB
