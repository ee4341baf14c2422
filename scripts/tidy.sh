#!/bin/sh
# Runs clang-tidy on all C++, after `make setup`. The extensions are checked through their unity files, as they are built.
set -eu
# Older versions also check torch's headers and the standard library's, and take four times as long.
tidy=$(command -v clang-tidy-22 || echo clang-tidy)
packages=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
python_headers=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')

{
  ls build/CMakeFiles/binding_*.dir/Unity/*.cxx build/CMakeFiles/_core.dir/Unity/*.cxx
  find csrc tests/cpp -name '*.cpp' -not -path 'csrc/torch/*' -not -path 'csrc/python/*'
} | xargs -P "$(getconf _NPROCESSORS_ONLN)" -I FILE "$tidy" --quiet FILE -- -std=c++20 -Icsrc -DFMT_HEADER_ONLY \
  -isystem "$packages/torch/include" -isystem "$packages/torch/include/kineto" \
  -isystem "$packages/wgpu/resources" -isystem "$python_headers" -isystem build/header_only
