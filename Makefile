BIN := .venv/bin

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy needs the packages nested as they are once installed.
	@tree=$$(mktemp -d) && mkdir $$tree/pocketfed && \
		ln -s "$(CURDIR)"/app/* $(foreach layer,broker edge_client models tff_pipeline,"$(CURDIR)/$(layer)") $$tree/pocketfed && \
		MYPYPATH=$$tree $(BIN)/mypy -p pocketfed; status=$$?; rm -r $$tree; exit $$status
