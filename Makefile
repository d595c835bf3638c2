PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
ASV := PATH="$(CURDIR)/$(BIN):$$PATH" asv
INSTALL := $(BIN)/uv pip install --quiet --python .venv --compile-bytecode -c constraints.txt
BASE ?= HEAD~1

.PHONY: demo test bench bench-tiny bench-compare

demo: .venv/installed
	$(BIN)/graphadv demo

test: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile

# One sample of each benchmark, in this environment. Narrow it with ONLY=<regular expression>.
bench: .venv/tools
	$(ASV) machine --yes
	$(ASV) run --python=same --quick --show-stderr --bench '$(ONLY)' --set-commit-hash $$(git rev-parse HEAD)

bench-tiny: .venv/tools
	$(ASV) machine --yes
	GRAPHADV_BENCH_TINY=1 $(ASV) run --python=same --quick --show-stderr --dry-run --launch-method forkserver

# Runs today's suite on the packages of BASE and of HEAD, in this environment.
bench-compare: .venv/tools
	$(ASV) machine --yes
	for commit in $$(git rev-parse $(BASE) HEAD); do \
		tree=$(CURDIR)/.asv/trees/$$commit && mkdir -p $$tree && \
		git archive $$commit graphadv kernels | tar -x -C $$tree && \
		ASV_PYTHONPATH=$$tree:$$tree/kernels $(ASV) run --python=same --bench '$(ONLY)' --set-commit-hash $$commit || exit 1; \
	done
	$(ASV) compare $$(git rev-parse $(BASE) HEAD)

.venv/installed: setup.py constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet uv
	$(INSTALL) -e .
	touch $@

# DeepRobust requires gensim, which does not build on this Python. The parts that we test against do not use it.
.venv/tools: .venv/installed
	$(INSTALL) -e '.[test,asv,ogb]'
	$(INSTALL) --no-deps deeprobust==0.2.11
	touch $@
