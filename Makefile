PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

# torch:python pairs that between them cover every layout. The default Python is that of .venv.
MATRIX ?= 2.8.0:3.10 2.9.1:3.12 2.10.0:3.13 2.11.0:3.14 2.12.1:3.12 2.14.1 2.15.0:3.12 2.16.0
MATRIX_DIR ?= .matrix
MATRIX_PYTHONS := $(foreach pair,$(MATRIX),$(MATRIX_DIR)/torch-$(firstword $(subst :, ,$(pair)))/bin/python)
# Those with nccl2, whose recorder is filled over the stand-in.
NCCL2_PYTHONS := $(lastword $(MATRIX_PYTHONS)) $(MATRIX_DIR)/torch-2.15.0/bin/python
# The last release with the older NCCL backend, and the newest.
NCCL_TORCHES ?= 2.14.1 2.16.0
NCCL_PYTHONS := $(NCCL_TORCHES:%=$(MATRIX_DIR)/torch-%/bin/python)
REAL_DIR ?= .real
# `make test-real REAL="--help"` lists the options.
REAL ?=
REAL_ENVIRONMENTS ?= training vllm
REAL_RUN := REAL_DIR="$(abspath $(REAL_DIR))" PYTHONPATH="$(abspath tests)" $(abspath $(BIN))/python -m real
HAS_TORCH = $(shell $(PYTHON) -c 'import importlib.util as u; print("yes" if u.find_spec("torch") else "")')

.DELETE_ON_ERROR:
.PHONY: run test test-nccl test-real recordings gpu-check wheels lint integration recorder-matrix layouts pins

run: .venv/run-ready
	$(BIN)/gpuwatch

# The tests start hundreds of processes, which would each compile the source if it may not be cached.
test: lint
	$(BIN)/python -m compileall -q src
	tests/run

# Downloads those two CUDA builds of torch, about 6 GB, and needs no GPU. The jobs mostly wait, and one
# computes for two minutes.
test-nccl: .venv/test-ready $(NCCL_PYTHONS)
	$(BIN)/python -m compileall -q src
	GPUWATCH_NCCL_PYTHONS="$(abspath $(NCCL_PYTHONS))" $(BIN)/pytest -n 5 --dist worksteal --timeout 360 tests/nccl

# Real frameworks under 200 seeded faults. It needs root, and takes about half an hour on two cores.
test-real: .venv/test-ready $(REAL_ENVIRONMENTS:%=$(REAL_DIR)/%/ready)
	$(BIN)/python -m compileall -q src
	$(REAL_RUN) $(REAL)

# Makes the recordings that `make test` replays again: one healthy run and one seed of each program,
# and two in which the engine of vLLM dies.
recordings: .venv/test-ready $(REAL_ENVIRONMENTS:%=$(REAL_DIR)/%/ready)
	$(REAL_RUN) --record tests/data/recordings --seeds 0 1 2 3 4 5 6 7 8 9 3068 3118

# It has an environment of its own, which is small: torch is PYTHON's, or else that of `make run`.
gpu-check:
	@nvidia-smi -L 2>/dev/null | grep -q '^GPU' || { echo "gpu-check needs an NVIDIA GPU, and nvidia-smi finds none here" >&2; exit 1; }
	$(PYTHON) -m venv --clear --without-pip .gpu-check
	$(PYTHON) -m pip --python .gpu-check/bin/python install --quiet --constraint constraints.txt \
	    $(if $(WHEELS),--no-index --find-links "$(WHEELS)") --editable .
	$(if $(HAS_TORCH)$(WHEELS),,$(MAKE) .venv/run-ready)
	PYTHONPATH=tests .gpu-check/bin/python -m gpu_check \
	    $(if $(HAS_TORCH)$(WHEELS),"$$(command -v $(PYTHON))",$(abspath $(BIN)/python)) --only $(ONLY)

# What gpu-check needs on a machine with no package index. FOR takes pip's options for another one.
wheels: | $(BIN)/python
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > .venv/needs
	$(BIN)/pip download --quiet --only-binary :all: --constraint constraints.txt $(FOR) \
	    --dest "$(or $(WHEELS),wheels)" --requirement .venv/needs hatchling editables

# ruff's cache keeps an old answer for a file that imports a module which has since moved.
lint: .venv/test-ready
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs Debian's Prometheus, Slurm, containerd and buildah, so it needs root.
integration: .venv/test-ready $(REAL_DIR)/kubernetes/bin/kubelet
	REAL_DIR="$(abspath $(REAL_DIR))" KUBERNETES="$(abspath $(REAL_DIR))/kubernetes/bin" tests/integration/run

$(REAL_DIR)/kubernetes/bin/kubelet:
	micromamba create --yes --quiet --prefix $(abspath $(REAL_DIR))/kubernetes --channel conda-forge \
	    kubernetes-server kubernetes-node kubernetes-client etcd

# Downloads a CUDA build of torch for each pair: about 30 GB in all.
recorder-matrix: .venv/test-ready $(MATRIX_PYTHONS)
	GPUWATCH_TEST_PYTHONS="$(abspath $(MATRIX_PYTHONS)) $(MORE_PYTHONS)" $(BIN)/pytest -s -q tests/live/test_recorder.py -k own_dump
	GPUWATCH_NCCL_PYTHONS="$(abspath $(NCCL2_PYTHONS))" $(BIN)/pytest -q tests/nccl/test_recorders.py
	GPUWATCH_NCCL_PYTHONS="$(abspath $(MATRIX_PYTHONS))" $(BIN)/pytest -q tests/nccl/test_memory.py -k figures

layouts: .venv/test-ready $(MATRIX_PYTHONS)
	$(BIN)/python scripts/layouts.py $(BIN)/python $(MATRIX_PYTHONS)

pins: .venv/test-ready
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > .venv/pins
	mv .venv/pins constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpuwatch needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/run-ready: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[stress,cu13]'
	touch $@

.venv/test-ready: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[stress,cu13,dev]'
	touch $@ .venv/run-ready

$(REAL_DIR)/training/ready: tests/real/requirements/training.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

$(REAL_DIR)/vllm/ready: tests/real/requirements/vllm.sh
	$(PYTHON) -m venv --clear $(@D)
	sh $< $(@D)
	touch $@

$(MATRIX_DIR)/torch-%/bin/python: | .venv/test-ready
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --clear --python $(or $(lastword $(subst :, ,$(filter $*:%,$(MATRIX)))),$(BIN)/python) $(MATRIX_DIR)/torch-$*
	$(BIN)/uv pip install --quiet --compile-bytecode --python $@ torch==$* numpy
