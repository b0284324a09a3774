#!/bin/sh
# Usage: check_install.sh PYTHON... Needs uv.
# Installs the last commit as a wheel and from a git URL, and runs the flow outside the checkout.
set -eu
uv=${UV:-uv}
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PREFECT_API_URL PYTHONDONTWRITEBYTECODE  # uv compiles no bytecode as it installs.

git clone --quiet "$project" checkout
"$uv" build --quiet --wheel checkout --out-dir wheels

for python in "$@"; do
    for source in "$scratch"/wheels/*.whl "git+file://$scratch/checkout"; do
        folder=$(mktemp -d -p "$scratch")
        "$uv" venv --quiet --python "$python" "$folder/env"
        "$uv" pip install --quiet --python "$folder/env" "$source"
        echo "$("$folder/env/bin/python" --version), from $source:"
        PATH="$folder/env/bin:$PATH" PREFECT_HOME="$scratch/prefect" BAGS=100 POINTS=100 \
            sh checkout/examples/demo/run.sh "$folder" --set embedding.name=sliced \
            >"$folder/log" 2>&1 || { cat "$folder/log"; exit 1; }
        tail -n 1 "$folder/log"
    done
done
