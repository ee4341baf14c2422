PYTHON ?= python3
export MODEL ?= Qwen/Qwen2.5-0.5B-Instruct
BIN := .venv/bin
CXX_FILES := $(shell find csrc tests/cpp -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := $(shell find csrc tests/cpp cmake -type f -not -name '*.pyc') CMakeLists.txt
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4
MAIN_TESTS := $(shell find tests -name 'test_*.py' -not -path 'tests/serving/*')
tests = $(foreach name,$(1),$(filter %/test_$(name).py,$(MAIN_TESTS)))
KERNEL_TESTS := $(call tests,pointwise reductions indexing matmul tiles attention linear_attention layers compile models experts quantized few_rows)
GREEDY_TESTS := tests/hf/test_generate.py::test_greedy_tokens_equal_the_cpus \
  tests/hf/test_hybrids.py::test_greedy_tokens_equal_the_cpus_in_padded_batches_and_across_chunks
# What depends most on the limits of the specification. `test-slow` runs all of the two lists above with those.
CORE_TESTS := $(call tests,pointwise reductions indexing matmul linear_attention) \
  tests/kernels/test_attention.py::test_head_sizes_and_group_sizes tests/kernels/test_quantized.py::test_it_reads_as_any_tensor_does \
  tests/ops/test_layers.py::test_the_gradient_of_a_table_larger_than_one_core_binding \
  tests/kernels/test_experts.py::test_experts_larger_than_one_binding 'tests/hf/test_generate.py::test_greedy_tokens_equal_the_cpus[Qwen3]' \
  'tests/hf/test_hybrids.py::test_greedy_tokens_equal_the_cpus_in_padded_batches_and_across_chunks[qwen3.5-moe]'
# What depends most on transformers' version. `test-slow` runs all of the second list.
GENERATION_TESTS := $(call tests,generate recordings declining interruptions old_files) \
  tests/kernels/test_experts.py::test_a_sparse_layer_decodes_in_at_most_eight_dispatches \
  tests/hf/test_hybrids.py::test_a_kept_cache_holds_no_step_past_the_end_and_serves_the_next_turn \
  tests/hf/test_heads.py::test_a_checkpoints_head_drafts_as_on_the_cpu_and_stays_out_of_the_model
ALL_GENERATION_TESTS := $(call tests,generate recordings declining interruptions adapters adapter_kinds experts linear_attention hybrids images chat drafts heads \
  old_files gguf architectures save_gguf packed schemes loading mmproj fitting)
WIDTH_TESTS := $(KERNEL_TESTS) $(call tests,random_graphs generate)
# Those that start servers take longest, so they go first.
SERVERS := $(patsubst %,tests/serving/test_%.py,ranks agents server load)
SERVING_TESTS := $(SERVERS) $(filter-out $(SERVERS),$(wildcard tests/serving/test_*.py))
WIDTHS := 4 8 16
OFFLINE := -m 'not slow and not real_checkpoint'

# Packages are installed without bytecode, which is then written only for the modules in use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup setup-vllm driver wheel demo test test-wheel test-quick test-transformers test-slow test-dawn test-widths test-swiftshader \
  validate-shaders test-macos test-windows registers conformance models sanitize lint format

setup: driver build/installed

driver:
	@scripts/install_vulkan.sh

# macOS comes with an older Python.
.venv/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "This needs Python 3.10 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'pip>=25.1'
	$(BIN)/pip install -q --no-compile --group dev
	touch $@

build/installed: .venv/ready $(BUILD_INPUTS)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install -q --no-compile --no-build-isolation --editable '.[hf,dawn]' \
	  -Cbuild-dir=build -Ccmake.define.TORCHWICK_TESTS=ON
	touch $@

setup-vllm: setup .venv/has-vllm

# From its source, which leaves out its CUDA libraries. Its front end in Rust is optional, and takes long to build.
.venv/has-vllm: .venv/ready
	$(BIN)/pip install -q --no-compile --group vllm
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=0.36.0 RUSTC=false CARGO=false \
	  $(BIN)/pip install -q --no-compile --no-build-isolation --no-binary vllm vllm==0.36.0
	touch $@

# It serves each torch that scripts/fetch_torches.py names.
wheel: .venv/ready
	$(BIN)/pip install -q --no-compile --group wheel
	$(BIN)/python scripts/fetch_torches.py build/torch
	rm -rf dist
	PATH="$(CURDIR)/$(BIN):$$PATH" TORCHWICK_OTHER_TORCHES=$(CURDIR)/build/torch \
	  $(BIN)/pip wheel -q --no-deps --no-build-isolation -w dist . -Cbuild-dir=build/wheel
ifeq ($(shell uname),Linux)
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --exclude 'libtorch_*.so' --exclude libc10.so -w dist dist/*.whl
	rm dist/*-linux_*.whl
endif

demo: setup
	@scripts/demo.sh

.venv/has-test-tools: .venv/ready
	$(BIN)/pip install -q --no-compile --group test
	touch $@

test: setup-vllm .venv/has-test-tools
	@if [ -x build/core_tests ]; then \
	  TORCHWICK_TEST_WGPU=$$(echo .venv/lib/*/site-packages/wgpu/resources/libwgpu_native-release.*) \
	  build/core_tests --gtest_brief=1; \
	else echo "No GoogleTest: skipping the C++ tests"; fi
	rm -rf build/shaders
	TORCHWICK_SHADER_FOLDER=$(CURDIR)/build/shaders $(PYTEST)
	TORCHWICK_SHADER_FOLDER=$(CURDIR)/build/shaders TORCHWICK_LIMITS=core TORCHWICK_CHECKS=1 $(PYTEST) $(CORE_TESTS)
	$(PYTEST) tests/conformance
	$(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder $(SERVING_TESTS)

test-quick: setup .venv/has-test-tools
	$(PYTEST) @tests/quick.txt

# .venv has the transformers that vLLM allows. These folders go ahead of it, with what they need beside it.
.venv/transformers-oldest: PACKAGES = transformers==5.16.1 'huggingface-hub<2'
.venv/transformers-newest: PACKAGES = transformers==5.27.1 'kernels>=0.19.1,<0.20'
.venv/transformers-%: .venv/ready Makefile
	rm -rf $@
	$(BIN)/pip install -q --no-compile --no-deps --target $@ $(PACKAGES)

# The newer huggingface-hub's pytest plugin does not exist in the older.
test-transformers: setup .venv/has-test-tools .venv/transformers-oldest .venv/transformers-newest
	for version in oldest newest; do \
	  PYTHONPATH=.venv/transformers-$$version PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist $(OFFLINE) \
	    $(GENERATION_TESTS) || exit; \
	done

build/llama.cpp-source: scripts/fetch_llama_cpp.sh | .venv/ready
	PYTHON=$(BIN)/python scripts/fetch_llama_cpp.sh $@
	touch $@

test-wheel: setup wheel
	$(BIN)/pytest -q tests/packaging

test-slow: setup-vllm .venv/has-test-tools build/llama.cpp-source sanitize test-wheel
	$(PYTEST) -m slow
	TORCHWICK_LIMITS=core TORCHWICK_CHECKS=1 $(PYTEST) $(KERNEL_TESTS) $(GREEDY_TESTS) tests/compiler/test_random_graphs.py
	TORCHWICK_CHECKS=1 $(PYTEST) $(WIDTH_TESTS)
	$(MAKE) test-transformers GENERATION_TESTS='$(ALL_GENERATION_TESTS)'
	$(BIN)/pytest -q tests/serving -m slow
	$(BIN)/python scripts/cross_compile.py macos torch
	$(MAKE) test-windows
	$(BIN)/python scripts/cross_compile.py windows torch

test-windows: .venv/has-test-tools
	$(BIN)/python scripts/windows_tests.py

test-macos: .venv/has-test-tools
	$(BIN)/python scripts/cross_compile.py macos core

# Those that `make test` has made.
validate-shaders: .venv/has-test-tools
	$(BIN)/python scripts/validate_shaders.py build/shaders

# Dawn reports lavapipe's true subgroup width, which is that of its vectors.
test-widths: setup .venv/has-test-tools
	for width in $(WIDTHS); do \
	  LP_NATIVE_VECTOR_WIDTH=$$((32 * width)) TORCHWICK_WEBGPU_LIBRARY=dawn $(PYTEST) $(OFFLINE) $(WIDTH_TESTS) || exit; \
	done

test-swiftshader: setup .venv/has-test-tools
	VK_DRIVER_FILES=/usr/lib/chromium/vk_swiftshader_icd.json $(PYTEST) $(OFFLINE) \
	  $(call tests,errors reductions matmul) tests/hf/test_generate.py::test_one_token_in_and_one_out \
	  tests/kernels/test_attention.py::test_head_sizes_and_group_sizes tests/kernels/test_quantized.py::test_it_reads_as_any_tensor_does

build/gpu_compilers/ready: scripts/gpu_compilers.sh
	scripts/gpu_compilers.sh $(@D)
	touch $@

registers: setup build/gpu_compilers/ready
	$(BIN)/python scripts/register_use.py build/gpu_compilers/root

test-dawn: setup .venv/has-test-tools
	TORCHWICK_WEBGPU_LIBRARY=dawn $(PYTEST) $(TESTS)

conformance: setup .venv/has-test-tools
	$(PYTEST) tests/conformance --every-op --op-table docs/ops.md
	$(PYTEST) tests/checkpoints

models: setup
	$(BIN)/python scripts/model_table.py

sanitize: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" cmake -S . -B build/sanitized -G Ninja -DTORCHWICK_TESTS=ON \
	  -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -DCMAKE_CXX_FLAGS='-fsanitize=address,undefined -fno-sanitize-recover=all'
	cmake --build build/sanitized --target core_tests
	build/sanitized/core_tests --gtest_brief=1

web/node_modules/ready: web/package.json
	cd web && npm install --silent --no-package-lock --no-audit --no-fund
	touch $@

lint: setup web/node_modules/ready
	cd web && npm run --silent lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python scripts/check_includes.py
	clang-format --dry-run --Werror $(CXX_FILES)
	actionlint .github/workflows/*.yml
	scripts/tidy.sh

format: .venv/ready web/node_modules/ready
	cd web && npm run --silent format
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	clang-format -i $(CXX_FILES)
