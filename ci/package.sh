#!/usr/bin/env bash
# Builds a wheel and installs it outside the checkout. Runs the demo and the benchmark from the
# wheel alone, then the README's examples after the README's install command.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

python -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log && exit 1; }
wheel=$(echo dist/*.whl)
python -m venv --without-pip .venv
install=(python -m pip --python .venv/bin/python install -q --no-compile)
"${install[@]}" "$wheel"
installed=$(.venv/bin/python -c 'import gpukm; print(gpukm.__path__[0])')
diff -r "$checkout/kernels" "$installed/kernels"
diff -r -x __pycache__ -x kernels "$checkout/gpukm" "$installed"
.venv/bin/gpukm demo
.venv/bin/gpukm bench --tiny --rounds 1 --backend numpy

# The arguments of the README's first `pip install`, with the wheel in place of the checkout.
readme=$checkout/README.md
grep -m 1 -oP 'pip install \K[^&]+' "$readme" | sed "s|\.\[|${wheel}[|" | xargs "${install[@]}"
awk '/^```/ { is_python = /python/; next } is_python' "$readme" | .venv/bin/python -
grep '^\.venv/bin/gpukm cluster ' "$readme" | bash -e
