#!/usr/bin/env bash
# Checks and times both GPU back ends, on x86-64 Linux with an NVIDIA GPU.
#
#   gpu_check.sh [cuda] [wgsl] [sanitize] [speed]   These steps, or all. Any failure is exit 1.
#   gpu_check.sh pack [PYTHON_VERSION]              On Debian or Ubuntu, for a machine with no network.
#
# It runs in $PYTHON or python3 if that has CuPy, PyTorch and the test tools, and then installs
# nothing. Otherwise uv makes an environment. `pack` fills gpu-check/ with what such a Python and
# its machine tend to lack: wgpu and the Vulkan loader. `sanitize` needs compute-sanitizer.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1

pack() {
  rm -rf gpu-check && mkdir -p gpu-check "$scratch/partial" || return
  python3 -m pip download -q -d gpu-check --no-deps --only-binary=:all: --python-version "$1" \
    --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
    $(grep -Eo '(wgpu|onnx-ir)>=[0-9.,<]+' pyproject.toml) rendercanvas cffi pycparser || return
  local apt=(apt-get -qq -oAPT::Architecture=amd64 -oAPT::Architectures=amd64
    -oDir::State::Lists="$scratch" -oDir::Cache="$scratch" -oAPT::Sandbox::User="$(id -un)")
  # NVIDIA's Vulkan driver loads the EGL and GL dispatchers too.
  "${apt[@]}" update && cd gpu-check &&
    "${apt[@]}" download libvulkan1 libegl1 libglvnd0 libopengl0 libgl1 libglx0 libgles2
}

unpack() {
  shopt -s nullglob
  for wheel in gpu-check/*.whl; do "$python" -m zipfile -e "$wheel" "$scratch/site" || return; done
  for package in gpu-check/*.deb; do dpkg -x "$package" "$scratch" || return; done
  # tests/typing holds the checkout under its installed name.
  export PYTHONPATH=$PWD/tests/typing:$scratch/site${PYTHONPATH:+:$PYTHONPATH}
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$scratch/usr/lib/x86_64-linux-gnu
}

lacking() {
  "$python" -c 'import sys, importlib.util as u
print(*(name for name in sys.argv[1:] if not u.find_spec(name)))' \
    click cupy hypothesis numpy onnx onnx_ir pytest safetensors torch 2>/dev/null || echo Python
}

suite=(-q -rs -p no:cacheprovider tests/runtime/layer --ignore-glob "*/test_cpu.py")

step_cuda() { NORMFOLD_DEVICES=cuda "$python" -m pytest "${suite[@]}" -k "cuda and not on-cpu"; }

step_wgsl() {
  NORMFOLD_DEVICES=gpu "$python" -m pytest "${suite[@]}" -k "gpu and not cuda" || return
  "$python" -c 'import sys
from normfold.runtime.engines.gpu_adapter import describe, find_adapter, is_software
print("WGSL ran on", describe(find_adapter()))
sys.exit(is_software(find_adapter()))'
}

# Without the frameworks' memory pools, in which an overrun would go unseen.
step_sanitize() {
  local failed=0 tests="cuda and (test_tensors or every_type or without_gaps or each_be_cut)"
  for tool in memcheck racecheck synccheck; do
    NORMFOLD_DEVICES=cuda PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
      compute-sanitizer --tool $tool --report-api-errors no --error-exitcode 1 "$python" -c \
      'import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main())' \
      "${suite[@]}" -k "$tests" || failed=1
  done
  return $failed
}

step_speed() {
  local failed=0
  "$python" benchmarks/gpu_speed.py || failed=1
  "$python" benchmarks/gpu_speed.py --half --channels-last || failed=1
  return $failed
}

scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
if [ "${1:-}" = pack ]; then
  pack "${2:-3.12}"
  exit
fi
[ $# != 0 ] || set -- cuda wgsl sanitize speed
for step; do
  declare -F "step_$step" >/dev/null && continue
  echo "There is no step '$step'. Choose from cuda, wgsl, sanitize and speed, or pack." >&2
  exit 2
done

python=${PYTHON:-python3}
if absent=$(unpack 2>/dev/null; lacking) && [ -z "$absent" ]; then
  unpack || exit 2
else
  echo "$python lacks: $absent. Making an environment with uv, which needs the network." >&2
  UV_PROJECT_ENVIRONMENT=.venv-gpu uv sync --locked --inexact --group dev \
    --extra gpu --extra cuda --extra torch || exit 2
  python=.venv-gpu/bin/python
fi

# Some containers mount the driver where the Vulkan loader does not look.
driver=/usr/local/nvidia/share
if [ -f $driver/vulkan/icd.d/nvidia_icd.json ]; then
  export VK_DRIVER_FILES=${VK_DRIVER_FILES:-$driver/vulkan/icd.d/nvidia_icd.json}
  export __EGL_VENDOR_LIBRARY_FILENAMES=$driver/glvnd/egl_vendor.d/10_nvidia.json
fi
export WGPU_BACKEND_TYPE=Vulkan PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

failed=()
for step; do
  echo "== $step"
  "step_$step" || failed+=("$step")
done
[ ${#failed[@]} = 0 ] || { echo "Failed: ${failed[*]}" >&2; exit 1; }
