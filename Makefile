MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?= --host 127.0.0.1

# Otherwise every vLLM process would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-full lint bench soak

serve: .venv/installed
	.venv/bin/vllm serve $(MODEL) $(ARGS)

test: lint
	ci/test -m "not full"

test-full: lint .venv/oldest/installed
	ci/install-buildah
	ci/test
	VENV=.venv/oldest ci/test -m "not full or each_release"

lint: .venv/installed
	ci/lint

bench: .venv/installed
	.venv/bin/python -m benchmarks $(BENCH)

soak: .venv/installed
	.venv/bin/python -m tests.soak

.venv/installed: pyproject.toml ci/install
	ci/install
	touch $@

.venv/oldest/installed: .venv/installed
	ci/install oldest
	touch $@
