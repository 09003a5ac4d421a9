BIN := .venv/bin
PYTHON ?= $(shell for each in python3.11 python3.12 python3.13 python3; do $$each -c '' 2>/dev/null && break; done; echo $$each)
INSTALLER := setup.cfg scripts/install.py scripts/tff.txt

LAYERS := core runtime inputs federated broker edge_client models tff_pipeline

.PHONY: demo test lint links test-programs demo-plan

demo: .venv/installed
	$(BIN)/pocketfed demo

test: .venv/installed-dev
	@$(MAKE) --no-print-directory -j2 test-programs lint
	@$(BIN)/python -m compileall -q app $(LAYERS)
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder

lint: links | .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The plans that ship for the demos. A test says when the first has to be exported again.
demo-plan: .venv/installed
	rm -rf app/quickstart/plan
	$(BIN)/pocketfed export app/quickstart --out app/quickstart/plan
	$(BIN)/python examples/gestures/make_plan.py

# Type checkers and editors cannot follow setup.cfg's package_dir, so they get the packages nested, as links.
links: | .venv/installed-dev
	@rm -rf .venv/links && mkdir -p .venv/links/pocketfed
	@ln -s "$(CURDIR)"/app/* $(LAYERS:%="$(CURDIR)/%") .venv/links/pocketfed
	@echo "$(CURDIR)/.venv/links" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/pocketfed-links.pth"

test-programs:
	@scripts/install-test-programs.sh

.venv/installed: $(INSTALLER)
	@$(PYTHON) scripts/install.py --or-server
	@touch $@

.venv/installed-dev: $(INSTALLER)
	@$(PYTHON) scripts/install.py --dev
	@touch .venv/installed $@
