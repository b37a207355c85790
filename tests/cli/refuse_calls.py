"""Runs a program in which some system calls fail, as on a file system that lacks them.

usage: refuse_calls.py ERRNO CALL[,CALL...] PROGRAM...
"""

import ctypes
import os
import platform
import struct
import sys

NUMBERS = {
    "x86_64": {"fallocate": [285], "link": [86, 265], "symlink": [88, 266]},
    "aarch64": {"fallocate": [47], "link": [37], "symlink": [36]},
}
LOAD_NUMBER, SKIP_UNLESS_EQUAL, RETURN = 0x20, 0x15, 0x06
SECCOMP_RET_ERRNO, SECCOMP_RET_ALLOW = 0x50000, 0x7FFF0000
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 38, 22, 2


def refuse(error: int, calls: list[str]) -> None:
    steps = [(LOAD_NUMBER, 0, 0, 0)]
    for call in calls:
        for number in NUMBERS[platform.machine()][call]:
            steps += [(SKIP_UNLESS_EQUAL, 0, 1, number), (RETURN, 0, 0, SECCOMP_RET_ERRNO | error)]
    steps.append((RETURN, 0, 0, SECCOMP_RET_ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")


if __name__ == "__main__":
    refuse(int(sys.argv[1]), sys.argv[2].split(","))
    os.execvp(sys.argv[3], sys.argv[3:])
