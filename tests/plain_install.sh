#!/usr/bin/env bash
# Installs the wheel with no extras in a fresh environment, and uses both backends from another folder.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# From a copy, so that the build leaves nothing in the checkout.
mkdir "$work/source" "$work/elsewhere"
cp -RL "$root"/{samesum,pyproject.toml,README.md} "$work/source"
"${PYTHON:-python3}" -m venv "$work/venv"
"$work/venv/bin/pip" wheel -q --no-deps --wheel-dir "$work" "$work/source"
"$work/venv/bin/pip" install -q --no-compile "${TORCH:-torch}" "$work"/samesum-*.whl
"$work/venv/bin/pip" list --format freeze | grep -iE '^(torch|jax|transformers|tokenizers|huggingface.hub)=='

cd "$work/elsewhere"
text=$(env -u PYTHONPATH "$work/venv/bin/samesum" generate --model HuggingFaceTB/SmolLM2-135M-Instruct --device cpu \
    --prompt "The capital of France is" --max-tokens 2)
echo "The capital of France is$text"
test "$text" = " Paris."

score() { env -u PYTHONPATH "$work/venv/bin/samesum" score --layers 1 --device cpu --prompt sums "$@"; }
on_torch=$(score)
on_jax=$(score --backend jax)
test "$on_torch" = "$on_jax"
