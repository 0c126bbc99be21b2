"""Decoding options -> a decoder."""

from deepspeech_tf.alphabet import Alphabet
from deepspeech_tf.config.schema import DecodingOptions
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.greedy import GreedyDecoder


def build_decoder(options: DecodingOptions, alphabet: Alphabet) -> Decoder:
    return GreedyDecoder(alphabet)
