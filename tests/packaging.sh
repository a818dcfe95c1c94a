#!/bin/sh
# Installs Feeler without extras and uses it outside the checkout: tests/packaging.sh PYTHON_VERSION wheel|git...
set -eu
uv=${UV:-uv}
repository=$(cd "$(dirname "$0")/.." && pwd)
version=$1
shift
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
cd "$directory"
printf 'gymnasium = "Walker2d-v5"\n\n[parameters]\n"body.torso.mass" = { scale = [0.5, 2.0] }\n' > walker.toml
for source in "$@"; do
    requirement="git+file://$repository"
    if [ "$source" = wheel ]; then
        "$uv" build --quiet --wheel --python "$version" --out-dir dist "$repository"
        requirement=$(echo dist/feeler-*.whl)
    fi
    "$uv" venv --quiet --clear --python "$version" venv
    "$uv" pip install --quiet --python venv "$requirement"
    venv/bin/feeler train pendulum --steps 8k --out pendulum --overwrite --quiet
    venv/bin/feeler train walker.toml --method blind --steps 1k --out walker --overwrite --quiet --no-report
    test -s pendulum/report.html
    venv/bin/python -c "import jax, sys; print('$source: passed on Python', sys.version.split()[0], 'with JAX', jax.__version__)"
done
