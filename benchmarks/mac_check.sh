#!/usr/bin/env bash
# Everything that needs a Mac with Apple silicon. Usage: benchmarks/mac_check.sh [NEW_FOLDER]
# The folder receives packages, recordings and results. Every step runs; any failure is exit 1.
set -uo pipefail
[ "$(uname)" = Darwin ] || { echo "This check needs a Mac." >&2; exit 2; }
out=${1:-mac-check}
mkdir "$out" && out=$(cd "$out" && pwd) || exit 2
cd "$(dirname "$0")/.."

export UV_PROJECT_ENVIRONMENT=.venv-mac
uv sync --locked --inexact --group dev --extra gpu --extra torch || exit 1
python=.venv-mac/bin/python
zoo=.venv-mac/zoo
failed=0

.venv-mac/bin/normfold devices | tee "$out/devices.txt"
$python -m pytest -q -rs --junitxml "$out/emulation.xml" \
  tests/runtime/engines/coreml/test_on_a_mac.py || failed=1
NORMFOLD_DEVICES=gpu $python -m pytest -q --junitxml "$out/metal.xml" tests/runtime/layer || failed=1
# Without the zoo, whose ResNets are downloaded, the other cases still run.
uv pip install --python $python timm torchvision && $python fixtures/make_zoo.py --out $zoo || failed=1
$python benchmarks/mac_record.py "$out/recordings" --zoo $zoo || failed=1
exit $failed
