# Sourced by the other scripts. `use_environment EXTRAS` moves to the checkout and activates .venv with
# those extras installed. PYTHON picks the interpreter, and PCA_VENV another folder.
use_environment() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    local venv="${PCA_VENV:-.venv}"
    local stamp="$venv/installed-$1"
    [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
    if ! cmp -s pyproject.toml "$stamp"; then
        echo "Installing pca-pipeline[$1] into $venv" >&2
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable ".[$1]" >&2
        cp pyproject.toml "$stamp"
    fi
    PATH="$(cd "$venv" && pwd)/bin:$PATH"
}
