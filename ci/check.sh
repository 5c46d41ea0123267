#!/usr/bin/env bash
# Every check that needs no GPU, in the active environment.
set -euo pipefail
cd "$(dirname "$0")/.."

ruff check .
ruff format --check .
lint-imports
mypy
GPUKM_REQUIRE_TOOLCHAIN=1 python -m pytest -n auto
ci/package.sh
