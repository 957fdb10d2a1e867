PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,torch,tensorrt-rtx,openvino,postgres
MAPPED := $(wildcard service workers integrations store migrations verifier converters)

export ORT_DISABLE_TELEMETRY := 1

.PHONY: install demo test test-slow test-wheel test-gpu lint types constraints

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

demo: install
	$(BIN)/python -m examples.demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

# The second line repeats the service's tests on PostgreSQL and an S3 server, which they start on loopback.
test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow
	$(BIN)/pytest --fleet tests/service --ignore tests/service/test_faults.py --ignore tests/service/test_demo.py

test-wheel: install
	.ci/wheel

test-gpu: install
	OPBLAME_REQUIRE_GPU=1 $(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow setuptools' package-dir, so it reads a tree of links shaped like the wheel.
types: install
	rm -rf .typecheck && mkdir -p .typecheck/opblame
	ln -s $(abspath $(wildcard opblame/*.py) $(MAPPED)) .typecheck/opblame/
	cd .typecheck && ../$(BIN)/mypy --config-file ../pyproject.toml --cache-dir ../.mypy_cache -p opblame
	MYPYPATH=.typecheck $(BIN)/mypy --explicit-package-bases $(wildcard examples/*.py benchmarks/*.py)

# Pins what .venv holds now. The local part of a version (+cpu) names a build, which differs between machines.
constraints:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip | sed 's/+.*//' > constraints.txt
