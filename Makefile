PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
SOURCES := Cargo.lock Cargo.toml pyproject.toml $(shell find rust/*/Cargo.toml rust/*/src -type f)

# PyO3 builds against this interpreter, whether cargo is invoked by pip or by a target below.
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python

.PHONY: demo test test-avx2 lint docs wheel-check bench-setup

demo: .venv/.built
	$(BIN)/mtl fit --task wind

test: .venv/.built .venv/.extras
	cargo test --workspace --locked
	$(BIN)/python -m pytest

# Reruns the vision tests with torch limited to AVX2. The Rust kernel tests need no second run,
# because they iterate over the supported instruction sets.
test-avx2: .venv/.built .venv/.extras
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
		$(BIN)/python -m pytest tests/vision

lint: .venv/.built .venv/.extras .venv/.lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest mtl._native

docs: .venv/.lint
	$(BIN)/zensical build --clean --strict

# Builds the wheel from the source distribution, to verify that the distribution is complete, and
# installs it without extras into a new virtual environment outside the checkout.
wheel-check: .venv/.lint
	rm -rf dist
	$(BIN)/maturin build --release --locked --sdist --out dist
	$(BIN)/python tests/install_smoke_test.py dist/*.whl

bench-setup: .venv/.built .venv/.extras
	$(INSTALL) --group bench

.venv/.created:
	$(PYTHON) -m venv .venv
	$(INSTALL) 'pip>=26.3.1'
	touch $@

.venv/.built: .venv/.created $(SOURCES)
	@echo "Building in release mode. The first build takes a few minutes."
	$(INSTALL) --editable .
	touch $@

.venv/.extras: pyproject.toml | .venv/.built
	$(INSTALL) --group test --editable '.[vision,ray,sklearn,onnx,sql]'
	touch $@

.venv/.lint: .venv/.created pyproject.toml
	$(INSTALL) --group lint
	touch $@
