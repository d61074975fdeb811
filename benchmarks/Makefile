# `make` measures, `make docs` turns results.json into the tables and plot of docs/performance.rst.
# `make ARGS=--help` lists the options.
PYTHON ?= python3
ARGS ?=

RUN = cd .. && benchmarks/.venv/bin/python -m

.PHONY: bench docs

bench: .venv/ready
	$(RUN) benchmarks $(ARGS)

docs: .venv/ready
	$(RUN) benchmarks.page $(ARGS)

.venv/ready: requirements.txt ../pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q --disable-pip-version-check -r requirements.txt -e ..
	@touch $@
