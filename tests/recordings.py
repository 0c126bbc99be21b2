"""Audio files of any kind, made in memory: by libsndfile, which is independent of the reader, or else by FFmpeg."""

import functools
import io

import av
import numpy as np
import soundfile

from deepspeech_tf.data.audio.reading import read_audio

RATE = 16000


def warble(seconds, rate=RATE):
    """A tone whose pitch wanders, with bursts of noise: no two stretches are alike, and a variable bit rate varies."""
    time = np.arange(round(seconds * rate)) / rate
    tone = 0.3 * np.sin(2 * np.pi * 500 * time + 170 * np.sin(1.7 * time) + 90 * np.sin(4.3 * time))
    noise = np.random.default_rng(0).normal(0, 0.02, len(time)) * (time % 1.3 < 0.3)
    return (tone + noise).astype(np.float32)


def by_libsndfile(samples, kind="WAV", subtype=None, rate=RATE, **how):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind, **how)
    return file.getvalue()


def by_ffmpeg(samples, kind, codec, rate=RATE, layout="mono", bit_rate=None, video=False, **options):
    file = io.BytesIO()
    with av.open(file, "w", kind, container_options=options) as container:
        picture = container.add_stream("mpeg4", rate=5, width=16, height=16) if video else None
        stream = container.add_stream(codec, rate=rate, layout=layout)
        if bit_rate:
            stream.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (stream.layout.nb_channels, 1)), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        if picture:
            for _ in range(5 * len(samples) // rate + 5):  # it outlasts the sound
                container.mux(picture.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
            container.mux(picture.encode(None))
        pieces = av.AudioResampler(frame_size=1024)
        for piece in [*pieces.resample(frame), *pieces.resample(None), None]:
            container.mux(stream.encode(piece))
    return file.getvalue()


def samples_of(content, rate=RATE):
    return read_audio(content, rate, "clip").samples


# Each kind of file: its rate, and a function of the samples that writes it.
KINDS = {
    "wav": (16000, lambda sound: by_libsndfile(sound)),
    "wav 24-bit stereo": (44100, lambda sound: by_libsndfile(np.stack([sound] * 2, 1), "WAV", "PCM_24", 44100)),
    "wav adpcm": (16000, lambda sound: by_libsndfile(sound, "WAV", "IMA_ADPCM")),
    "wav holding mp3": (16000, lambda sound: by_ffmpeg(sound, "wav", "libmp3lame")),
    "rf64": (16000, lambda sound: by_libsndfile(sound, "RF64")),
    "aiff": (16000, lambda sound: by_libsndfile(sound, "AIFF")),
    "sphere": (16000, lambda sound: by_libsndfile(sound, "NIST")),
    "flac": (16000, lambda sound: by_libsndfile(sound, "FLAC")),
    "mp3 cbr": (44100, lambda sound: by_ffmpeg(sound, "mp3", "libmp3lame", 44100, bit_rate=64000)),
    "mp3 vbr": (16000, lambda sound: by_libsndfile(sound, "MP3", bitrate_mode="VARIABLE", compression_level=0.5)),
    "mp3 bare": (22050, lambda sound: by_ffmpeg(sound, "mp3", "libmp3lame", 22050, write_xing="0")),
    "vorbis": (16000, lambda sound: by_libsndfile(sound, "OGG", "VORBIS")),
    "opus speech": (16000, lambda sound: by_libsndfile(sound, "OGG", "OPUS", compression_level=0.97)),
    "opus music": (48000, lambda sound: by_ffmpeg(sound, "ogg", "libopus", 48000, "stereo")),
    "m4a": (16000, lambda sound: by_ffmpeg(sound, "ipod", "aac")),
    "m4a fragmented": (
        16000,
        lambda sound: by_ffmpeg(sound, "mp4", "aac", frag_duration="500000", movflags="delay_moov"),
    ),
    "m4a lossless": (16000, lambda sound: by_ffmpeg(sound, "ipod", "alac")),
    "aac": (16000, lambda sound: by_ffmpeg(sound, "adts", "aac")),
    "webm": (48000, lambda sound: by_ffmpeg(sound, "webm", "libopus", 48000)),
    "webm from a browser": (48000, lambda sound: by_ffmpeg(sound, "webm", "libopus", 48000, live="1")),
    "mp4 video": (16000, lambda sound: by_ffmpeg(sound, "mp4", "aac", video=True)),
    "mkv video": (22050, lambda sound: by_ffmpeg(sound, "matroska", "aac", 22050, video=True)),
    "ts video": (16000, lambda sound: by_ffmpeg(sound, "mpegts", "aac", video=True)),
    "wma": (16000, lambda sound: by_ffmpeg(sound, "asf", "wmav2", bit_rate=48000)),
}


@functools.cache
def recording(kind):
    """Seven seconds of `warble`."""
    rate, write = KINDS[kind]
    return write(warble(7, rate))
