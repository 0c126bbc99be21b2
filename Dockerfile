# The GPU image: docker build -t deepspeech-tf .    See docs/docker.md.
#
# CUDA comes from locked pip packages, and the driver from the host. TensorFlow's own images are no base
# for this: several held a cuDNN that their TensorFlow could not load, and so trained on the CPU.
ARG BASE_IMAGE=python:3.12-slim-bookworm
FROM ${BASE_IMAGE}

# Process 1 ignores every signal that it has no handler for, so `docker stop` needs an init.
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*

# The gigabytes come before the source, so that editing the source leaves this layer cached.
COPY docker/requirements.lock /opt/deepspeech-tf/docker/
RUN python -m pip install --no-cache-dir --no-deps --only-binary :all: -r /opt/deepspeech-tf/docker/requirements.lock

# cuDNN looks for NVRTC in nvidia/nvrtc, and pip puts it in nvidia/cuda_nvrtc.
RUN ln -sfn cuda_nvrtc "$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia/nvrtc"

COPY . /opt/deepspeech-tf
WORKDIR /opt/deepspeech-tf
RUN chmod -R a+rX . \
    && python -m pip install --no-cache-dir --no-deps --no-build-isolation . \
    && rm -rf build ./*.egg-info \
    && python -m pip check \
    && python docker/check_libraries.py

# Both folders are open to all, since `--user` may name any number.
RUN (id app >/dev/null 2>&1 || useradd --uid 1000 --home-dir /home/app app) \
    && install -d -m 1777 /home/app /workspace \
    && ln -sf /opt/deepspeech-tf/bin /opt/deepspeech-tf/data /workspace/

ENV DEEPSPEECH_TF_DEVICE=gpu \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CUDA_CACHE_MAXSIZE=4294967296 \
    HOME=/home/app \
    LANG=C.UTF-8 \
    PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["tini", "-s", "--", "python", "/opt/deepspeech-tf/docker/entrypoint.py"]
CMD ["doctor"]
