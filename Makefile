BIN := .venv/bin
PYTHON ?= $(shell python3.11 -c '' 2>/dev/null && echo python3.11 || echo python3)
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
RUNS_TFF := $(BIN)/python -c 'import platform, sys; sys.exit((sys.platform, platform.machine(), sys.version_info[:2]) != ("linux", "x86_64", (3, 11)))'

.PHONY: demo test lint test-programs demo-plan

demo: .venv/installed
	$(BIN)/pocketfed demo

test: .venv/installed-dev test-programs lint
	$(BIN)/pytest -n 2 --dist loadfile

lint: | .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy needs the packages nested as they are once installed.
	@tree=$$(mktemp -d) && mkdir $$tree/pocketfed && \
		ln -s "$(CURDIR)"/app/* $(foreach layer,core runtime inputs federated broker edge_client models tff_pipeline,"$(CURDIR)/$(layer)") $$tree/pocketfed && \
		MYPYPATH=$$tree $(BIN)/mypy -p pocketfed; status=$$?; rm -r $$tree; exit $$status

# The plan that ships for the demo. A test says when it has to be exported again.
demo-plan: .venv/installed
	rm -rf app/quickstart/plan
	$(BIN)/pocketfed export app/quickstart --out app/quickstart/plan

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
