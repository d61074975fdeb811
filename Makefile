# Each target makes its own virtual environment and installs what it needs.
# docs/contributing.rst describes the targets and these variables.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 4
PINS ?=
ARGS ?=
BROKER ?=

ifeq ($(BROKER),qpid)
export PYAMQPRPC_QPID_LIB := $(or $(shell .ci/install-qpid),$(error cannot set up BROKER=qpid))
override undefine PYAMQPRPC_URL
else ifneq ($(BROKER),)
export PYAMQPRPC_RABBITMQ_BIN := \
	$(or $(shell .ci/install-rabbitmq4 $(BROKER)),$(error cannot set up BROKER=$(BROKER)))
override undefine PYAMQPRPC_URL
endif

.PHONY: demo demo-neutron bench-neutron test test-slow test-mariadb test-galera test-release test-openstack lint docs soak bench dashboard broker prometheus postgres mariadb mariadb-headers nft

demo: $(VENV)/demo/ready $(if $(PYAMQPRPC_URL)$(PYAMQPRPC_QPID_LIB),,broker)
	@$(WITH_BROKER) $(VENV)/demo/bin/python examples/control_plane/demo.py $(ARGS)

test: $(VENV)/test/ready $(if $(PYAMQPRPC_QPID_LIB),,broker prometheus postgres)
	$(VENV)/test/bin/python -m pytest -n $(WORKERS) --dist loadgroup -m "not (slow or mariadb or galera)" $(ARGS)

test-slow: $(VENV)/test/ready broker prometheus postgres
	$(VENV)/test/bin/python -m pytest -n $(WORKERS) --dist loadgroup -m "slow and not (mariadb or galera)" $(ARGS)

test-mariadb: $(VENV)/test-mariadb/ready broker $(if $(PYAMQPRPC_MYSQLD),,mariadb)
	$(VENV)/test-mariadb/bin/python -m pytest -n 2 tests/sql -m mariadb $(ARGS)

test-galera: $(VENV)/test-mariadb/ready mariadb
	$(VENV)/test-mariadb/bin/python -m pytest tests/sql -m galera $(ARGS)

test-release: $(VENV)/test/ready broker
	$(VENV)/test/bin/python -m pytest -n 2 tests/ops/release.py $(ARGS)

test-openstack: $(VENV)/test-openstack/ready broker
	$(VENV)/test-openstack/bin/python -m tests.oslo.openstack $(ARGS)

demo-neutron: $(VENV)/demo-neutron/ready broker mariadb
	$(VENV)/demo-neutron/bin/python -W ignore examples/neutron/demo.py

bench-neutron: $(VENV)/demo-neutron/ready broker mariadb
	$(VENV)/demo-neutron/bin/python -W ignore examples/neutron/measure.py $(ARGS)

lint: $(VENV)/lint/ready
	$(VENV)/lint/bin/ruff check .
	$(VENV)/lint/bin/ruff format --check .
	$(VENV)/lint/bin/mypy --strict
	$(VENV)/lint/bin/mypy --strict examples/control_plane tests/typed/uses*.py
	$(VENV)/lint/bin/mypy --strict examples/*_site examples/kubernetes examples/*.py
	$(VENV)/lint/bin/pyright --pythonpath $(VENV)/lint/bin/python tests/typed/uses*.py

docs: $(VENV)/docs/ready
	$(VENV)/docs/bin/sphinx-build -q -W --keep-going docs docs/_build

SOAK_VENV = $(VENV)/$(if $(filter mariadb,$(ARGS)),test-mariadb,test)
soak: $(SOAK_VENV)/ready broker postgres $(filter mariadb,$(ARGS)) $(if $(filter cluster,$(ARGS)),nft)
	$(SOAK_VENV)/bin/python -m tests.soak $(ARGS)

bench: broker postgres
	$(MAKE) -C benchmarks ARGS='$(ARGS)'

dashboard: $(VENV)/demo/ready $(if $(PYAMQPRPC_URL),,broker) prometheus
	@$(WITH_BROKER) $(VENV)/demo/bin/python grafana/live.py $(ARGS)

WITH_BROKER = $(if $(PYAMQPRPC_URL),,$(VENV)/demo/bin/python -m pyamqprpc.testing)
BACKEND = $(VENV)/demo/bin/python -c \
	'from pyamqprpc.testing._broker import find_backend; print(find_backend())'

# A local RabbitMQ, else Docker, else install RabbitMQ. `Broker` itself never installs anything.
broker: $(VENV)/demo/ready
	@case "$$($(BACKEND) 2>/dev/null)" in \
	local) ;; \
	docker) $(VENV)/demo/bin/python -m pip install -q -e '.[docker]' ;; \
	*) test -n "$$PYAMQPRPC_RABBITMQ_BIN" || command -v rabbitmq-server >/dev/null \
		|| .ci/install rabbitmq-server; $(BACKEND) >/dev/null ;; \
	esac

prometheus:
	@{ command -v prometheus && command -v promtool; } >/dev/null || .ci/install prometheus

postgres:
	@ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || command -v initdb >/dev/null \
		|| .ci/install postgresql

mariadb:
	@PATH=$$PATH:/usr/sbin command -v mariadbd >/dev/null \
		|| .ci/install mariadb-server galera-4 rsync

# mysqlclient has no wheels for Linux.
$(VENV)/test-mariadb/ready: | mariadb-headers
mariadb-headers:
	@{ pkg-config --exists libmariadb && command -v cc; } >/dev/null 2>&1 \
		|| .ci/install libmariadb-dev pkg-config gcc python3-dev

nft:
	@{ PATH=$$PATH:/usr/sbin command -v nft && command -v ip; } >/dev/null || .ci/install nftables iproute2

# An environment is named after the extra that it holds.
$(VENV)/%/ready: pyproject.toml
	@echo "Setting up $(@D)"
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || .ci/install python3-venv
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install -q --disable-pip-version-check -e '.[$*]' $(PINS)
	@touch $@
