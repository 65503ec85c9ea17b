# Any Python 3 can install uv, which then finds or downloads the version in .python-version.
BOOTSTRAP_PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(PYTHON_VERSION)
UV := .tools/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --python $(BIN)/python --constraints requirements.lock
KERNELS := $(wildcard $(addprefix src/amserve/kernels/*.,pyx pxd pxi h))
# Code from a newer generator would not load on the oldest protobuf that we declare.
GENERATOR := grpcio-tools==1.86.1

# Container images often set it, and every process of the tests would then recompile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve demo test lint protos lock image

serve: .venv/built
	$(BIN)/amserve serve --data data

demo: .venv/built
	$(BIN)/amserve demo

# The workers already fill the cores, where the busy-waiting of BLAS threads slows them severalfold.
test: .venv/built .venv/group-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

lint: .venv/built .venv/group-test .venv/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(UV)
	$(UV) run --no-project --isolated --with '$(GENERATOR)' \
		python -m grpc_tools.protoc -Iprotos --python_out=src --pyi_out=src --grpc_python_out=src \
		protos/amserve/v1/*.proto

lock: $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-annotate --python-version $(PYTHON_VERSION) \
		--all-extras $(addprefix --group ,test lint build bench fuzz) pyproject.toml \
		--custom-compile-command 'make lock' --output-file requirements.lock

image:
	docker build -f deploy/Dockerfile --build-arg PYTHON_VERSION=$(PYTHON_VERSION) -t amserve:0.1.0 .

# From /, because a pyenv shim fails here if it lacks the version in .python-version.
$(UV):
	cd / && $(BOOTSTRAP_PYTHON) -m venv "$(CURDIR)/.tools"
	.tools/bin/python -m pip install --quiet --constraint requirements.lock uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv

.venv/built: .venv/pyvenv.cfg pyproject.toml requirements.lock setup.py $(KERNELS)
	$(INSTALL) --build-constraints requirements.lock --reinstall-package amserve --editable .
	touch $@

.venv/group-%: .venv/pyvenv.cfg pyproject.toml requirements.lock
	$(INSTALL) --group $*
	touch $@
