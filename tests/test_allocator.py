"""Which of a process's allocations glibc keeps for reuse."""

import os
import platform
import subprocess
import sys

import pytest

from deepspeech_tf.devices.machine import python_path

PROGRAM = """
import ctypes, sys
from deepspeech_tf.devices import machine

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
if sys.argv[1] == "command":
    machine.keep_freed_memory()
with machine.large_tensors_reused():
    within = libc.malloc(2**26)
print(*(address < libc.sbrk(0) for address in (within, libc.malloc(2**26))))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("caller", "on_the_heap"), [("command", "True False"), ("library", "False False")])
def test_large_tensors_are_reused_only_while_asked_and_only_in_our_own_commands(caller, on_the_heap):
    command, environment = [sys.executable, "-c", PROGRAM, caller], {"PYTHONPATH": python_path()}
    environment |= {name: value for name, value in os.environ.items() if name.startswith("LD_")}
    assert subprocess.check_output(command, env=environment, text=True).strip() == on_the_heap
