"""An interactive Slurm shell is one process, however many tasks Slurm counts."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT

PROGRAM = """
import os, sys
from deepspeech_tf.training.distributed import topology
if sys.argv[1]:
    terminal = os.open(sys.argv[1], os.O_RDWR)  # the first that a session's leader opens becomes its own
task = os.getpid() if sys.argv[2] == "command" else os.getppid()
print(topology.siblings({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "40405", "SLURM_TASK_PID": str(task)}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
@pytest.mark.parametrize(
    ("has_terminal", "task", "one_of_several"),
    [(True, "shell", False), (False, "shell", True), (True, "command", True)],
    ids=["typed in srun --pty bash", "a script that srun starts from that shell", "srun --pty deepspeech-tf"],
)
def test_only_what_is_typed_in_an_interactive_shell_counts_as_alone(has_terminal, task, one_of_several):
    controller, terminal = os.openpty()
    command = [sys.executable, "-c", PROGRAM, os.ttyname(terminal) if has_terminal else "", task]
    done = subprocess.run(command, cwd=ROOT, start_new_session=True, capture_output=True, text=True, check=True)
    os.close(terminal)
    os.close(controller)
    assert ("Slurm has started this command 4 times" in done.stdout) == one_of_several
