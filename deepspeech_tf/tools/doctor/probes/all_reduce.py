from deepspeech_tf.tools.doctor.probes.trials import AllReduce

__all__ = ["AllReduce"]
