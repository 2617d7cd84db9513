#!/usr/bin/env bash
# Install ssl3d into a clean environment outside the checkout, and run the quick ablation there.
#   tools/check_install.sh wheel   from a wheel that is built from the last commit
#   tools/check_install.sh git     from this repository's URL
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

case "${1:-}" in
  wheel)
    git clone --quiet "$checkout" source
    "$checkout/.venv/bin/python" -m build --outdir dist source >/dev/null
    rm -rf source
    package=$(echo dist/*.whl) ;;
  git) package="git+file://$checkout" ;;
  *) echo "Usage: $0 wheel|git" >&2; exit 2 ;;
esac

"${PYTHON:-python3}" -m venv clean
# Python compiles the few modules that are imported, which is far less than pip would.
unset PYTHONDONTWRITEBYTECODE
clean/bin/pip install --quiet --no-compile --constraint "$checkout/constraints.txt" "$package"
clean/bin/ssl3d grid --ablation quick --launcher local
clean/bin/python -c "import numpy, ssl3d; ssl3d.embed('pretrained', numpy.random.rand(1024, 3))"
test -s workspace/reports/quick/report.html
test -s workspace/mlflow/mlflow.db
