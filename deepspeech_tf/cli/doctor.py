"""`deepspeech-tf doctor`."""

import shutil
import sys

from deepspeech_tf.cli.run import Command, Invocation
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.doctor import DoctorOptions
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError


def _doctor(invocation: Invocation) -> int:
    from deepspeech_tf.tools.doctor import render
    from deepspeech_tf.tools.doctor.diagnosis import diagnose

    options = invocation.section(DoctorOptions)
    if options.json and options.markdown:
        raise UserError("--json and --markdown are two forms of one report. Pass one of them.")
    device = DeviceOptions(device=options.device).wanted
    log.info("Checking the driver and TensorFlow...")
    diagnosis = diagnose(device, options.trials, options.timeout)
    if options.json:
        print(render.as_json(diagnosis))
    elif options.markdown:
        print(render.as_markdown(diagnosis))
    elif sys.stdout.isatty():
        print(render.as_text(diagnosis, max(shutil.get_terminal_size().columns, 40)))
    else:
        print(render.as_text(diagnosis))
    return 0 if diagnosis.usable else 2


COMMAND = Command(
    "doctor",
    "Say whether the GPU is usable, and if not, why and how to fix it.\n"
    "Exits with 0 if the machine's best device is usable, else with 2.",
    (DoctorOptions,),
    _doctor,
)
