PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint docs published

$(VENV)/.installed: pyproject.toml setup.py $(wildcard capsbench/kernels/c/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(VENV)/.installed
	$(BIN)/capsbench matrix --name demo --question "Does routing help to assign parts to wholes?" --dataset parts --seeds 3
	$(BIN)/capsbench report --study demo

test: $(VENV)/.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.installed
	rm -rf build/docs && mkdir -p build/docs
	tar -c *.md CITATION.cff docs/*.md examples results/published/report | tar -xC build/docs
	$(BIN)/mkdocs build --strict

published: $(VENV)/.installed
	rm -rf results/published/report
	$(BIN)/capsbench report --results-dir results/published --out results/published/report
	$(BIN)/python docs/figures.py

# For a machine with no network: the wheels that it lacks, unpacked. There, set PYTHONPATH=carried.
LACKING ?= pydantic platformdirs lazy-loader cloudpickle pytest hypothesis
TARGET_PYTHON ?= 3.12
TARGET_PLATFORM ?= manylinux2014_x86_64
carried:
	$(PYTHON) -m pip install --quiet --no-warn-conflicts --no-compile --target $@ --only-binary :all: \
		--python-version $(TARGET_PYTHON) --platform $(TARGET_PLATFORM) $(LACKING)
