#!/usr/bin/env bash
# On a GPU host: the GPU tests, compute-sanitizer and the k-means benchmark, within eight minutes.
# It installs nothing and needs no network. Tests that need Dask, Polars or openpyxl are skipped
# where those are absent.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 1
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python=${PYTHON:-python3}
logs=${GPUKM_LOGS:-$(mktemp -d)}
mkdir -p "$logs"
summary=() failed=0

# record NAME SECONDS VERDICT: anything but "passed" fails the run.
record() {
    summary+=("$(printf '%-12s %4d s  %s' "$@")")
    [[ $3 == passed ]] || failed=1
}

# stage NAME DEADLINE COMMAND...: the deadline counts seconds from the script's start, so a stage
# gets the time that earlier ones left.
stage() {
    local name=$1 start=$SECONDS left=$(($2 - SECONDS)) verdict=FAILED
    shift 2
    echo "== $name"
    timeout --signal=INT --kill-after=5 $((left > 0 ? left : 1)) "$@" >"$logs/$name.log" 2>&1 &
    trap 'kill -INT $! 2>/dev/null; exit 130' INT TERM # timeout leaves the terminal's process group.
    wait $!
    case $? in
        0) verdict=passed ;;
        124 | 137) verdict="FAILED: out of time" ;;
    esac
    [[ $verdict == passed ]] || tail -n 40 "$logs/$name.log"
    record "$name" $((SECONDS - start)) "$verdict"
}

has() { "$python" -c "import $1" 2>/dev/null; }

finish() {
    printf '\nLogs are in %s\n' "$logs"
    printf '%s\n' "${summary[@]}"
    exit $failed
}

# Without a GPU every test below would be skipped, and pass.
stage device 40 "$python" -c '
import sys
from gpukm.backends import open_backend
from gpukm.protocols import BackendUnavailableError
try:
    print(open_backend("cuda").device.limits)
except BackendUnavailableError as error:
    sys.exit(str(error))'
((failed)) && finish
has pytest || { record tests 0 "NOT RUN: needs pytest" && finish; }

pytest=("$python" -m pytest -q -m "gpu and not slow")
parallel=()
has xdist && parallel=(-n $(($(nproc) < 8 ? $(nproc) : 8)))
# Every variant's first-use check. It comes first so that each is compiled once, not once a worker.
variants=tests/cuda/test_launch.py
stage kernels 110 "${pytest[@]}" "${parallel[@]}" $variants
stage tests 200 "${pytest[@]}" "${parallel[@]}" --ignore $variants tests

sanitizer=$(PATH=$PATH:${CUDA_PATH:-/usr/local/cuda}/bin command -v compute-sanitizer)
deadline=200
for tool in memcheck synccheck racecheck; do
    ((deadline += 40))
    if [[ -z $sanitizer ]]; then
        record $tool 0 "NOT RUN: needs compute-sanitizer on PATH or in CUDA_PATH"
        continue
    fi
    # CuPy's pool would hide an overrun of one buffer. API errors reach Python as exceptions.
    stage $tool $deadline env GPUKM_TEST_UNPOOLED=1 "$sanitizer" --tool $tool \
        --report-api-errors no --error-exitcode 1 "${pytest[@]}" $variants
done

# Triton compiles flashlib's kernels for each shape. Do that in parallel, and discard those times.
benchmark=("${pytest[@]}" bench/gpu/test_kmeans.py)
stage warm-up 390 "${benchmark[@]}" "${parallel[@]}" --rounds=1 -k "noise and not default_fit"
stage benchmark 470 "${benchmark[@]}" --results="$logs/benchmark.jsonl"
# The summary names the peers that were timed, and those that are missing.
sed -n '/ ratios =/,$p' "$logs/benchmark.log"
echo
cat "$logs/device.log"
finish
