#!/bin/sh
# Usage: run.sh FOLDER [FLAG...]. Flags go to `distreg run`. A second run redoes nothing.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
cd "$1"
shift
cp "$here/config.toml" .

# Another seed gives other mixtures, so the held-out bags share nothing with the training bags.
test -f train.parquet ||
    distreg simulate modes train.parquet --bags "${BAGS:-1000}" --points "${POINTS:-500}" --seed 0
test -f held-out.parquet ||
    distreg simulate modes held-out.parquet --bags 200 --points "${POINTS:-500}" --seed 1

distreg run config.toml "$@"
distreg report study -o "$PWD/report.html"
python "$here/score.py"
