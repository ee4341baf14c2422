#!/bin/sh
# Runs clang-tidy on all C++, after `make setup`. The torch layer is checked through its unity files, as it is built.
set -eu
packages=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
python_headers=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')

{
  ls build/CMakeFiles/_C.dir/Unity/*.cxx
  find csrc tests/cpp -name '*.cpp' -not -path 'csrc/torch/*'
} | xargs -P "$(getconf _NPROCESSORS_ONLN)" -I FILE clang-tidy --quiet FILE -- -std=c++20 -Icsrc -DFMT_HEADER_ONLY \
  -isystem "$packages/torch/include" -isystem "$packages/torch/include/kineto" \
  -isystem "$packages/wgpu/resources" -isystem "$python_headers"
