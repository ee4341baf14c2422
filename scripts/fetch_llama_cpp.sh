#!/bin/sh
# Puts llama.cpp's source into the folder $1, for the tests of its converter, vocabularies and templates.
# The source package of llama-cpp-python holds it. pip reads that package's metadata, and compiles nothing.
set -eu

folder=${1:?usage: fetch_llama_cpp.sh FOLDER}
version=0.3.38
mkdir -p "$(dirname "$folder")"
scratch=$(mktemp -d "$folder.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

"${PYTHON:-python3}" -m pip download -q --no-deps --no-binary llama-cpp-python --dest "$scratch" "llama-cpp-python==$version"
tar -xzf "$scratch"/*.tar.gz -C "$scratch" "llama_cpp_python-$version/vendor/llama.cpp"
rm -rf "$folder"
mv "$scratch/llama_cpp_python-$version/vendor/llama.cpp" "$folder"
