PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
LATEST_PYTHON_VERSION := 3.15
BIN := .venv/bin
UV := .venv-uv/bin/uv
INSTALL := $(UV) pip install --quiet --constraints constraints.txt

# uv installs no bytecode. If Python may not cache it either, every process spends seconds compiling JAX's source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint smoke install benchmark packaging browser constraints

demo: install
	$(BIN)/feeler train pendulum --out runs/demo --overwrite
	$(BIN)/feeler eval runs/demo
	$(BIN)/python examples/drive_pendulum.py runs/demo

test: lint smoke browser
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(PYTEST_OPTIONS)

# Adds the slow cases, which repeat a tested behavior for the other methods.
test-all:
	$(MAKE) test PYTEST_OPTIONS=--slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the wheel without extras on the latest Python, and trains outside the checkout.
smoke: $(UV)
	UV=$(abspath $(UV)) UV_CONSTRAINT=$(abspath constraints.txt) tests/packaging.sh $(LATEST_PYTHON_VERSION) wheel

# The same from a wheel and from a git URL, on both Python versions, with the newest release of each dependency.
packaging: $(UV)
	for version in $(PYTHON_VERSION) $(LATEST_PYTHON_VERSION); do \
		UV=$(abspath $(UV)) tests/packaging.sh $$version wheel git || exit; \
	done

# The report is tested in Chromium.
browser:
	@command -v chromedriver >/dev/null || { apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium chromium-driver; } >/dev/null \
		|| echo "Install chromium and chromedriver to test the report in a browser."

benchmark: .venv/.dev .venv-peers/.installed
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/race.py
	$(BIN)/python benchmarks/waits.py
	$(BIN)/python benchmarks/selection.py
	$(BIN)/python benchmarks/deployment.py
	$(BIN)/python benchmarks/fit.py

# Pins the latest release of each dependency.
constraints: $(UV)
	{ echo "# The versions that are tested, on Python $(PYTHON_VERSION) and $(LATEST_PYTHON_VERSION). Update them with: make constraints"; \
	  echo uv | $(UV) pip compile --quiet --no-header --no-annotate --python-version $(PYTHON_VERSION) \
		--extra dev --extra mjx --extra onnx --extra ray pyproject.toml -; } > constraints.txt.new
	mv constraints.txt.new constraints.txt

install: .venv/.installed

# uv finds the interpreter that .python-version names, or downloads it.
$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet -c constraints.txt uv

.venv/.installed: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON_VERSION) .venv
	$(INSTALL) --python .venv -e .
	touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) --python .venv -e ".[dev,mjx,onnx,ray]"
	touch $@

.venv-peers/.installed: benchmarks/requirements.txt | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON_VERSION) .venv-peers
	$(UV) pip install --quiet --python .venv-peers -r benchmarks/requirements.txt
	touch $@
