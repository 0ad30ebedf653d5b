"""An inference script that answers with what it can see of its process."""

import asyncio
import gc
import getpass
import importlib.util
import json
import locale
import logging
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import warnings

import torch

import __main__


def origin(name):
    spec = importlib.util.find_spec(name)
    return spec and spec.origin and spec.origin.rpartition("site-packages")[2]


def in_child(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd="/")
    return done.stdout.strip() or done.returncode


def in_pool(method):
    import in_code

    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply_async(in_code.name).get(60)


def status(field):
    with open("/proc/self/status") as lines:
        return next(line.split()[1] for line in lines if line.startswith(field))


def look(context):
    root = logging.getLogger()
    limits = [name for name in dir(resource) if name.startswith("RLIMIT_")]
    names = ("in_code", "in_root", "in_both", "in_lib", "jinja2", "fsspec", "model_service_worker")
    return {
        **{f"variable {name}": value for name, value in os.environ.items()},
        **{f"import {name}": origin(name) for name in names},
        **{
            f"child imports {name}": in_child(f"import {name} as m; print(m.__file__)")
            for name in names[:3]
        },
        **{f"pool by {method}": in_pool(method) for method in ("fork", "spawn", "forkserver")},
        **{f"handler of {each.name}": repr(signal.getsignal(each)) for each in signal.Signals},
        **{name: resource.getrlimit(getattr(resource, name)) for name in limits},
        **{f"context {name}": value for name, value in context.system_properties.items()},
        **{f"status {field}": status(field) for field in ("Umask", "SigBlk", "SigIgn")},
        "context model_name": context.model_name,
        "context manifest": context.manifest and sorted(context.manifest["model"]),
        "context has a yaml": isinstance(context.model_yaml_config, dict),
        "context metrics": callable(context.metrics.add_counter),
        "python is on PATH": bool(shutil.which("python")),
        "working folder": os.getcwd(),
        "__name__": __name__,
        "__file__": __file__,
        "__main__ has a file": os.path.isfile(getattr(__main__, "__file__", "")),
        "__main__ has a spec": __main__.__spec__ is not None,
        "arguments": len(sys.argv),
        "flags": repr(sys.flags),
        "writes bytecode": not sys.dont_write_bytecode,
        "log level": root.level,
        "log handlers": [h.stream is sys.stdout for h in root.handlers],
        "log line": [h.format(logging.makeLogRecord({"msg": "x"})) for h in root.handlers],
        "library log level": logging.getLogger("botocore").getEffectiveLevel(),
        "shows warnings by": warnings.showwarning.__module__,
        "encodings": [sys.stdout.encoding, sys.getfilesystemencoding(), locale.getlocale()],
        "stdin is a terminal": sys.stdin.isatty(),
        "temp folder is writable": os.access(tempfile.gettempdir(), os.W_OK),
        "user": getpass.getuser(),
        "is on the main thread": threading.current_thread() is threading.main_thread(),
        "has an event loop": not asyncio.get_event_loop().is_running(),
        "collects garbage": gc.isenabled(),
        "recursion limit": sys.getrecursionlimit(),
        "scheduler": [os.sched_getscheduler(0), os.nice(0)],
        "start method": multiprocessing.get_start_method(),
        "exit code of a child": subprocess.run("exit 3", shell=True).returncode,
        "torch": [torch.is_grad_enabled(), str(torch.get_default_dtype()), torch.get_num_threads()],
    }


def model_fn(model_dir, context):
    return look(context) | {"model_dir": model_dir}


def transform_fn(model, body, content_type, accept):
    return json.dumps(model)
