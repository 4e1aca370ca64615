PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
LOWEST := .venv/lowest
NEWEST := .venv/newest
# Even two cores take three workers, since the federations' tests mostly wait. Reordered, the files with the fewest
# tests would come last, and those are the slowest.
PYTEST := pytest -q --numprocesses 3 --dist loadfile --no-loadscope-reorder

# The tests start many processes, each of which would otherwise compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest docs test-lowest test-newest bench bench-gpu

demo: $(READY)
	$(BIN)/hushgrad train example:adult --epsilon 1 --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(READY)
	$(MAKE) --jobs 2 lint pytest

lint: $(READY) docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

docs: $(READY)
	$(BIN)/mkdocs build --strict

# The tests against the lowest version of each dependency that pyproject.toml admits. Flower needs newer ones, so it is left out.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	grep -v '^flower' pyproject.toml | sed -n '/^dependencies/,/^test/p' | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/' > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/lowest.txt --editable ".[test]"
	OMP_NUM_THREADS=1 $(LOWEST)/bin/$(PYTEST) --ignore tests/flower --ignore tests/cli/test_deployment_commands.py $(ARGS)

# The tests against what a user's `pip install` takes today, PyTorch included.
test-newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[flower,test]"
	OMP_NUM_THREADS=1 $(NEWEST)/bin/$(PYTEST) $(ARGS)

bench: $(READY)
	$(BIN)/python benchmarks/speed/step.py $(ARGS)

bench-gpu: $(READY)
	$(BIN)/python benchmarks/speed/step.py --device cuda $(ARGS)
	$(BIN)/python benchmarks/speed/step.py --device cuda --large $(ARGS)
	$(BIN)/python benchmarks/speed/memory.py --device cuda --large

# Most of the installed modules are never imported, and compiling them would take a third of the time.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
