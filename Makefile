BIN := .venv/bin
PYTHON ?= $(shell python3.11 -c '' 2>/dev/null && echo python3.11 || echo python3)
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
RUNS_TFF := $(BIN)/python -c 'import platform, sys; sys.exit((sys.platform, platform.machine(), sys.version_info[:2]) != ("linux", "x86_64", (3, 11)))'

LAYERS := core runtime inputs federated broker edge_client models tff_pipeline

.PHONY: demo test lint links test-programs demo-plan

demo: .venv/installed
	$(BIN)/pocketfed demo

test: .venv/installed-dev test-programs lint
	@$(BIN)/python -m compileall -q app $(LAYERS)
	$(BIN)/pytest -n 3 --dist loadfile

lint: links | .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The plan that ships for the demo. A test says when it has to be exported again.
demo-plan: .venv/installed
	rm -rf app/quickstart/plan
	$(BIN)/pocketfed export app/quickstart --out app/quickstart/plan

# Type checkers and editors cannot follow setup.cfg's package_dir, so they get the packages nested, as links.
links: | $(BIN)/uv
	@rm -rf .venv/links && mkdir -p .venv/links/pocketfed
	@ln -s "$(CURDIR)"/app/* $(LAYERS:%="$(CURDIR)/%") .venv/links/pocketfed
	@echo "$(CURDIR)/.venv/links" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/pocketfed-links.pth"

test-programs:
	@scripts/install-test-programs.sh

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/installed: setup.cfg | $(BIN)/uv
	@if $(RUNS_TFF); then \
		echo "Installing pocketfed and TensorFlow Federated into .venv (2.3 GB)"; \
		$(INSTALL) -e '.[workstation]' && $(INSTALL) --no-deps tensorflow-federated==0.87.0; \
	else \
		echo "TensorFlow Federated needs Linux x86-64 and Python 3.11; installing pocketfed without it"; \
		$(INSTALL) -e '.[server]'; \
	fi
	@touch $@

.venv/installed-dev: .venv/installed
	@$(RUNS_TFF) || { echo "The tests need TensorFlow Federated; the Dockerfile has it on any machine"; exit 1; }
	$(INSTALL) -e '.[workstation,dev]'
	@touch $@
