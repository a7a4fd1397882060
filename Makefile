# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-numpy test-lowest test-lowest-quick lint benchmark clean

demo: build/flights.parquet
	$(BIN)/parerm fit $< --target late --family binomial --features distance,hour,month,carrier,origin \
		--categorical month --shards 4

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal $(TESTS)

# The solvers again, without the compiled loops.
test-numpy: $(VENV)/.has-test
	PARERM_BACKEND=numpy $(BIN)/python -m pytest -n 2 --dist worksteal tests/solvers/test_refine.py \
		tests/solvers/test_lasso.py tests/solvers/test_one_read.py tests/inference/test_families.py \
		tests/absorb/test_estimates.py

# The same tests, in a new environment with the lowest versions that pyproject.toml allows.
# Without cached bytecode, each worker and command that they start would compile its imports.
test-lowest: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) build/lowest
	$(BIN)/uv pip compile --quiet --python build/lowest --resolution lowest-direct --no-deps \
		--extra plot --extra s3 pyproject.toml > build/lowest/versions.txt
	$(BIN)/uv pip install --quiet --python build/lowest --constraints build/lowest/versions.txt \
		--editable '.[test]'
	PYTHONDONTWRITEBYTECODE= build/lowest/bin/python -m pytest -n 2 --dist worksteal $(TESTS)

# The tests that lean most on the details of pandas, Arrow and Dask.
test-lowest-quick:
	$(MAKE) test-lowest TESTS="tests/data/test_arrow.py tests/data/test_expression.py \
		tests/data/test_labels.py tests/files/test_parquet.py tests/storage/test_version_2.py"

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

benchmark: $(VENV)/.has-benchmark
	$(BIN)/python -m benchmarks.speed --write
	$(BIN)/python -m benchmarks.other_problems --write

clean:
	rm -rf $(VENV) build

build/flights.parquet: examples/flights.py $(VENV)/.has-demo
	mkdir -p build
	$(BIN)/python $< $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "parerm needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# pip's resolver takes minutes over the test extra, and then settles on an old Dask.
$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.has-%: pyproject.toml setup.py $(wildcard parerm/_kernels/*.[ch]) | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
		--reinstall-package parerm --editable '.[$*]'
	touch $@
