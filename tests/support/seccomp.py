"""Runs a command in which `prctl` refuses some of its options, as it does on AWS Lambda.

Usage: python seccomp.py OPTION[,OPTION...] COMMAND...
"""

import ctypes
import errno
import os
import platform
import struct
import sys

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
_SYS_PRCTL = {"x86_64": 157, "aarch64": 167}
# The BPF instructions, the offsets in `struct seccomp_data`, and the filter's verdicts.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_SYSCALL_NUMBER, _FIRST_ARGUMENT = 0, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


def refusing(*options):
    """The words to put before a command."""
    return sys.executable, __file__, ",".join(map(str, options))


def _install_filter(options):
    count = len(options)
    program = [
        (_LOAD, 0, 0, _SYSCALL_NUMBER),
        (_JUMP_IF_EQUAL, 0, count + 1, _SYS_PRCTL[platform.machine()]),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        *((_JUMP_IF_EQUAL, count - index, 0, option) for index, option in enumerate(options)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(
        _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, 0, 0
    ):
        raise OSError(ctypes.get_errno(), "The seccomp filter was refused")


if __name__ == "__main__":
    _install_filter([int(option) for option in sys.argv[1].split(",")])
    os.execv(sys.argv[2], sys.argv[2:])
