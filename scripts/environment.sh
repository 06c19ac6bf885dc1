# Sourced by the other scripts. `use_environment EXTRAS` moves to the checkout and activates .venv with
# those extras installed. PYTHON picks the interpreter, and PCA_VENV another folder. With PCA_OLDEST set,
# every direct dependency is installed at the lowest version that pyproject.toml allows.
use_environment() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    local venv="${PCA_VENV:-.venv}"
    local stamp="$venv/installed-$1"
    [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
    if ! cmp -s pyproject.toml "$stamp"; then
        echo "Installing pca-pipeline[$1] into $venv" >&2
        local pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
        if [ -n "${PCA_OLDEST:-}" ]; then
            "${pip[@]}" uv >&2  # pip cannot choose the lowest versions
            "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --resolution lowest-direct --upgrade \
                --editable ".[$1]" >&2
        else
            "${pip[@]}" --editable ".[$1]" >&2
        fi
        cp pyproject.toml "$stamp"
    fi
    PATH="$(cd "$venv" && pwd)/bin:$PATH"
}
