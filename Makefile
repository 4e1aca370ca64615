PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test bench

demo: $(READY)
	$(BIN)/hushgrad train example:adult --epsilon 1 --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

bench: $(READY)
	$(BIN)/python benchmarks/step.py $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
