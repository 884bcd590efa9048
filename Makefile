PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint docs published studies

$(VENV)/.installed: pyproject.toml setup.py $(wildcard capsbench/kernels/c/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(VENV)/.installed
	$(BIN)/capsbench matrix demo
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
	tar -c *.md CITATION.cff docs/*.md docs/images examples results/README.md results/*.csv | tar -xC build/docs
	$(BIN)/capsbench report --results-dir results/published --out build/docs/report
	$(BIN)/mkdocs build --strict

# First it packs any run that was merged into results/published, or trained there.
published: $(VENV)/.installed
	$(BIN)/python results/collect.py results/published
	$(BIN)/python docs/figures.py

# Trains STUDIES into WORK/runs, with the code of COMMIT. WORK keeps that code, so later edits here change no run.
WORK ?= results/work
COMMIT ?= HEAD
PINNED := cd $(WORK)/code && PYTHONPATH=$(abspath $(WORK)/code) nice -n 19
studies: $(VENV)/.installed | $(WORK)/code $(WORK)/runs/packs
	$(if $(STUDIES),,$(error Name the studies, as in: make studies STUDIES="small ladder"))
	$(PINNED) $(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	printf '%s\n' $(STUDIES) | ($(PINNED) xargs -I STUDY $(abspath $(BIN))/python -m capsbench matrix STUDY \
		--results-dir $(abspath $(WORK)/runs) --jobs 2 --no-mlflow $(FLAGS))

$(WORK)/code:
	git worktree add --force --detach $@ $(COMMIT)

$(WORK)/runs/packs:
	mkdir -p $(@D) && cp -R results/published/packs $@

# For a machine with no network: the wheels that it lacks, unpacked. There, set PYTHONPATH=carried.
LACKING ?= pydantic platformdirs lazy-loader cloudpickle loky pooch pytest hypothesis
TARGET_PYTHON ?= 3.12
TARGET_PLATFORM ?= manylinux2014_x86_64
carried:
	$(PYTHON) -m pip install --quiet --no-warn-conflicts --no-compile --target $@ --only-binary :all: \
		--python-version $(TARGET_PYTHON) --platform $(TARGET_PLATFORM) $(LACKING)
