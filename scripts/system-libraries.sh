#!/bin/sh
# WeasyPrint needs Pango, and LightGBM needs OpenMP. Install them where that takes no password;
# otherwise print the line to run. Without Pango everything but the PDF works, so this never fails.
python=$1

present() { "$python" -c 'import weasyprint, lightgbm' >/dev/null 2>&1; }
has() { command -v "$1" >/dev/null 2>&1; }

present && exit 0

sudo=sudo
[ "$(id -u)" = 0 ] && sudo=
if has apt-get; then
    line="$sudo apt-get update && $sudo apt-get install -y libpango-1.0-0 libpangoft2-1.0-0 libharfbuzz-subset0 fonts-dejavu-core libgomp1"
elif has dnf; then
    line="$sudo dnf install -y pango dejavu-sans-fonts libgomp"
elif has apk; then
    line="$sudo apk add pango font-dejavu libgomp"
elif has pacman; then
    line="$sudo pacman -S --needed --noconfirm pango ttf-dejavu"
elif has brew; then
    sudo=
    line="brew install pango libomp"
else
    echo "The PDF report needs Pango. Install it with your system's package manager." >&2
    exit 0
fi

if [ -z "$sudo" ] || sudo -n true 2>/dev/null; then
    echo "Installing system libraries: $line" >&2
    sh -c "$line" </dev/null >&2 && present && exit 0
fi
printf 'The PDF report needs Pango. To install it, run:\n  %s\n' "$line" >&2
