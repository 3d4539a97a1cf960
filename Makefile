# Every target builds .venv if need be, and installs what it uses.
PYTHON ?= python3
# On Linux, torch comes with about 5 GB of CUDA libraries. To do without them, add this to your first make:
#   TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=
# Recipes use the relative path, because the folder's own may hold spaces.
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
INSTALL_TORCH = $(if $(TORCH_INDEX),$(BIN)/pip install --index-url '$(TORCH_INDEX)' torch torchvision)
# One thread for each worker, and bytecode that is kept for the new interpreters that the tests start.
TESTING := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=

.PHONY: run test lint test-types test-notebooks test-library gpu docs notebooks export

run: .venv/.library  ## train and certify binary MNIST
	$(BIN)/wide-stoch-pac train binary-mnist

# The three slow parts run side by side, so that no core waits for the last test of another part.
test: lint  ## lint, type-check, run every notebook at a small size, and run the tests
	@$(MAKE) --no-print-directory --keep-going --jobs 3 test-types test-notebooks test-library

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check tests scripts setup.py

test-types: .venv/.dev
	$(BIN)/mypy

test-notebooks: .venv/.dev
	$(TESTING) $(BIN)/python scripts/run_nbdev_test.py

test-library: .venv/.dev
	$(TESTING) $(BIN)/pytest --numprocesses 2

gpu:  ## run the tests that need a GPU and, if they pass, store its benchmark in results/gpu.json
	@nvidia-smi -L 2>/dev/null | grep -q GPU || \
		{ echo "make gpu needs an NVIDIA GPU, and nvidia-smi finds none. Nothing was run or stored." >&2; exit 1; }
	@$(MAKE) --no-print-directory .venv/.dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || \
		{ echo "The torch in .venv cannot use this GPU. If it is a CPU build, delete .venv. Nothing was stored." >&2; exit 1; }
	$(BIN)/pytest -m gpu
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test --flags gpu --n_workers 2
	$(BIN)/wide-stoch-pac bench --device cuda --out results/gpu.json
	@echo "The tests passed. If you commit results/gpu.json, put its figures in README.md and the page on speed."

export: .venv/.dev  ## write the package from the notebooks
	$(BIN)/nbdev_export

notebooks: .venv/.embeddings  ## execute the notebooks in place at full size; NOTEBOOKS=… picks some
	$(BIN)/python scripts/execute_notebooks.py $(NOTEBOOKS)

docs: .venv/.dev  ## render the book into _docs/
	rm -rf _proc _docs
	sh scripts/with_quarto.sh $(BIN)/nbdev_docs
	@echo "Open _docs/index.html, or serve the folder for search: $(PYTHON) -m http.server -d _docs"

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.library: settings.ini setup.py | .venv/bin/pip
	$(INSTALL_TORCH)
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: settings.ini setup.py | .venv/bin/pip
	$(INSTALL_TORCH)
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.library

.venv/.embeddings: .venv/.dev
	$(BIN)/pip install -e '.[embeddings]'
	touch $@
