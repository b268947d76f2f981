#!/usr/bin/env bash
# Checks and times both GPU back ends. For Linux with an NVIDIA GPU, its Vulkan driver, and
# compute-sanitizer from the CUDA toolkit on the PATH. Every step runs; any failure is exit 1.
set -uo pipefail
cd "$(dirname "$0")/.."

export UV_PROJECT_ENVIRONMENT=.venv-gpu
uv sync --locked --inexact --group dev --extra gpu --extra cuda --extra torch || exit 1
python=.venv-gpu/bin/python
suite=(-m pytest -q tests/runtime/layer)
failed=0

.venv-gpu/bin/normfold devices
NORMFOLD_DEVICES=gpu,cuda $python "${suite[@]}" || failed=1
for tool in memcheck racecheck synccheck; do
  NORMFOLD_DEVICES=cuda compute-sanitizer --tool $tool --error-exitcode 1 \
    $python "${suite[@]}" -k "not 128_mib and not workgroups" || failed=1
done
$python benchmarks/gpu_speed.py || failed=1
$python benchmarks/gpu_speed.py --half --channels-last || failed=1
exit $failed
