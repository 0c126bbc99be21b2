"""`python -m deepspeech_tf NAME ...`"""

import sys

from deepspeech_tf.cli.main import main

sys.exit(main())
