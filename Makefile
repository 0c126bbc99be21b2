# Each target sets up .venv first. For another interpreter: make test PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin

.PHONY: help demo test test-slow test-all lint docs docker-check gpu-check

help:  ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

.venv/.runtime: requirements.txt
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one, as in: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.txt
	touch $@

.venv/.dev: .venv/.runtime requirements-dev.txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt
	touch $@

demo: .venv/.runtime  ## train on synthetic English, fine-tune on Russian, transcribe a file
	rm -rf demo/en demo/ru
	$(BIN)/python bin/train.py --config data/en/demo.yaml
	$(BIN)/python bin/train.py --config data/ru/demo.yaml
	$(BIN)/python bin/transcribe.py --checkpoint_dir demo/en data/en/audio/test-002.opus

# In the order of their names. By their count of tests, the slowest files would come last and leave a core idle.
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test: .venv/.dev  ## run the quick tests
	$(PYTEST) -m 'not slow'

test-slow: .venv/.dev  ## run the others: real processes, clusters and large networks
	$(PYTEST) -m slow

test-all: test test-slow  ## run both

lint: .venv/.dev  ## ruff, mypy and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.runtime  ## write the flag reference
	$(BIN)/python -m deepspeech_tf.cli.manual > docs/flags.md

docker-check:  ## build the GPU image with buildah, and use it on the CPU
	bash docker/check.sh

gpu-check: .venv/.dev  ## on a machine with a GPU: confirm the cuDNN path
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements.txt -e '.[gpu]'
	$(BIN)/python bin/doctor.py --device gpu
	$(BIN)/python -m pytest -q tests/test_gpu.py
	$(BIN)/python benchmarks/gpu_check.py
