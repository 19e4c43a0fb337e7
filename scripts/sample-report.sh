#!/bin/sh
# Regenerates reports/sample/ from the demo. The argument is the folder that holds `ldpaudit`.
set -eu
bin=$(cd "$1" && pwd)
sample=$(cd "$(dirname "$0")/.." && pwd)/reports/sample

if ! command -v pdftoppm >/dev/null 2>&1; then
    echo "The picture of page one needs pdftoppm. Install poppler-utils." >&2
    exit 1
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# The report records its command, so a relative --out keeps this machine's paths out of it.
"$bin/ldpaudit" demo --out demo
pdftoppm -png -r 90 -singlefile demo/report.pdf demo/report
mkdir -p "$sample"
cp demo/report.html demo/report.pdf demo/report.png demo/result.json "$sample"
