PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,torch,tensorrt-rtx,openvino,postgres
MAPPED := $(wildcard service workers integrations store migrations verifier converters)

export ORT_DISABLE_TELEMETRY := 1
# The tests start thousands of processes, each of which would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow toolchains test-toolchains test-wheel test-gpu test-onnx-mlir lint types options constraints .typecheck

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

demo: install
	$(BIN)/python -m examples.demo

test: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m 'not slow and not toolchain'

# The second line repeats the service's tests on PostgreSQL and an S3 server, which they start on loopback.
# Those left out choose their own database, or use none. Many of these tests mostly wait, so three share two cores.
test-slow: ONE_BACKING := faults demo docker sandbox
test-slow: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m 'slow and not toolchain'
	$(BIN)/pytest --numprocesses 3 --dist loadfile --fleet tests/service $(ONE_BACKING:%=--ignore tests/service/test_%.py)

# Several GB, most of it the CUDA build of PyTorch that Torch-TensorRT needs. To renew one, delete its folder.
toolchains: $(foreach name,ort-old paddle torch-trt,.toolchains/$(name)/toolchain.json)

.toolchains/ort-old/%: REQUIREMENTS := onnxruntime==1.22.0
.toolchains/paddle/%: REQUIREMENTS := paddlepaddle==3.3.1 paddle2onnx==2.1.0 packaging
.toolchains/torch-trt/%: REQUIREMENTS := torch-tensorrt-rtx==2.14.0
.toolchains/%/toolchain.json: | install
	OPBLAME_TOOLCHAINS=.toolchains $(BIN)/opblame toolchain add $* --quiet $(REQUIREMENTS)

test-toolchains: toolchains
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m toolchain tests/toolchains

test-wheel: install
	.ci/wheel

test-gpu: toolchains
	OPBLAME_REQUIRE_GPU=1 $(BIN)/pytest -m gpu

test-onnx-mlir: install
	$(BIN)/pytest -m onnx_mlir tests/onnx_mlir

lint: install .typecheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd .typecheck && ../$(BIN)/lint-imports --no-cache --no-logo ../.importlinter

types: install .typecheck
	cd .typecheck && ../$(BIN)/mypy --config-file ../pyproject.toml --cache-dir ../.mypy_cache -p opblame
	MYPYPATH=.typecheck $(BIN)/mypy --explicit-package-bases $(wildcard examples/*.py examples/plugin/*.py benchmarks/*.py benchmarks/zoo/*.py)

# mypy and import-linter do not follow setuptools' package-dir, so they read a tree of links shaped like the wheel.
.typecheck:
	rm -rf .typecheck && mkdir -p .typecheck/opblame
	ln -s $(abspath $(filter-out %/__pycache__,$(wildcard opblame/*)) $(MAPPED)) .typecheck/opblame/

# After a change to verifier/schema/options.py. The script imports the file that it replaces.
options: install
	$(BIN)/python .ci/option_arguments.py > opblame/option_arguments.new
	mv opblame/option_arguments.new opblame/option_arguments.py

# Pins what .venv holds now. The local part of a version (+cpu) names a build, which differs between machines.
constraints:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip | sed 's/+.*//' > constraints.txt
