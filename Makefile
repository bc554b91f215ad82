# make demo          builds for this machine, then runs, checks and times a layer on its best device
# make wheel         builds one manylinux wheel for every supported GPU, in dist/
# make test          runs every test that this machine can
# make test-gpu      runs the GPU tests alone, and fails without a GPU
# make sanitize      runs a representative set of them under compute-sanitizer
# make asan          runs the CPU tests with AddressSanitizer and UBSan
# make test-arm      cross-compiles for Arm, and runs the C++ tests under qemu
# make test-newest   runs the tests that use transformers again, under its newest release
# make test-vllm     tests the plugin in a vLLM engine on the CPU, in an environment of its own
# make test-sglang   likewise for SGLang
# make test-install  installs from a wheel, an sdist and git, and runs the demo from each
# make lint          runs clang-format, clang-tidy, ruff and mypy
#
# The first of these to run installs what they need into VENV. To use an environment that already
# has it, set PYTHON instead. CMAKE_ARGS and PYTEST_ARGS are passed on.

VENV ?= .venv
VLLM_VENV ?= .venv-vllm
SGLANG_VENV ?= .venv-sglang
BUILD ?= build
NATIVE ?= OFF
JOBS ?= $(shell nproc)
SANITIZER_TOOLS ?= memcheck racecheck synccheck initcheck

ifndef PYTHON
PYTHON := $(abspath $(VENV))/bin/python
ENVIRONMENT := $(VENV)/installed
export PATH := $(abspath $(VENV))/bin:$(PATH)
endif

CONFIGURE = cmake -S . -G Ninja -DMOEFUSE_PYTHON=ON -DMOEFUSE_TESTS=ON -DMOEFUSE_NATIVE=$(NATIVE) \
	-DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(CMAKE_ARGS)
PYTEST = $(PYTHON) -m pytest -q $(PYTEST_ARGS)
CXX_FILES = $(shell find include src tests examples \
	-name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: build configure demo test test-cpp test-gpu test-install test-newest test-vllm
.PHONY: wheel test-arm test-sglang sanitize asan lint clean

build: configure
	cmake --build $(BUILD) -j $(JOBS) --target moefuse_binding

configure: $(ENVIRONMENT)
	$(CONFIGURE) -B $(BUILD)

$(VENV)/installed: pyproject.toml constraints.txt
	python3 -m venv $(VENV)
	$(PYTHON) -c 'import tomllib; file = tomllib.load(open("pyproject.toml", "rb")); \
		project = file["project"]; extras = project["optional-dependencies"].values(); \
		print(*sum(extras, file["build-system"]["requires"] + project["dependencies"]), sep="\n")' \
		> $(VENV)/requirements.txt
	$(PYTHON) -m pip install -r $(VENV)/requirements.txt -c constraints.txt cmake ninja
	touch $@

demo: NATIVE = ON
demo: build
	PYTHONPATH=python $(PYTHON) -m moefuse demo

# torch brings OpenMP, and apache-tvm-ffi its own library.
wheel: $(ENVIRONMENT)
	rm -f $(BUILD)/plain-wheel/*.whl
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PYTHON) -m pip wheel . --no-deps --no-build-isolation \
		--wheel-dir $(BUILD)/plain-wheel -C build-dir=$(BUILD)/release -C cmake.define.MOEFUSE_CUDA=ON \
		-C 'cmake.define.MOEFUSE_GPUS=80;86;89;90;100;120;89-ptx'
	$(PYTHON) -m auditwheel repair --exclude libgomp.so.1 --exclude libtvm_ffi.so --wheel-dir dist \
		$(BUILD)/plain-wheel/*.whl

# Threads that spin while they wait make small layers very slow on a busy machine.
test test-arm test-cpp test-newest test-vllm test-sglang asan: export OMP_WAIT_POLICY ?= passive

test: test-cpp
	$(PYTEST)

# The C++ tests, then the example against the installed package.
test-cpp: build
	cmake --build $(BUILD) -j $(JOBS)
	ctest --test-dir $(BUILD) --output-on-failure
	@test -d $(BUILD)/tests/cpp/CMakeFiles/moefuse_tests.dir || \
		echo 'SKIPPED the C++ unit tests, which need libgtest-dev and libgmock-dev'
	cmake --install $(BUILD) --prefix $(BUILD)/installed
	cmake -S examples/cpp -B $(BUILD)/example -G Ninja -DCMAKE_PREFIX_PATH="$(abspath $(BUILD))/installed"
	cmake --build $(BUILD)/example
	$(BUILD)/example/example

# Needs Debian's g++-aarch64-linux-gnu, googletest and qemu-user. Python's path has nlohmann-json.
test-arm: $(ENVIRONMENT)
	cmake -S . -B $(BUILD)/arm -G Ninja --toolchain cmake/aarch64-qemu.cmake -DMOEFUSE_CUDA=OFF \
		-DMOEFUSE_TESTS=ON -DMOEFUSE_GTEST_SOURCE=/usr/src/googletest \
		-DCMAKE_INCLUDE_PATH="$$($(PYTHON) -c 'import sys; print(*sys.path, sep=";")')"
	cmake --build $(BUILD)/arm -j $(JOBS)
	ctest --test-dir $(BUILD)/arm --output-on-failure

test-gpu sanitize: export MOEFUSE_REQUIRE_GPU = 1

test-gpu: build
	$(PYTEST) -m gpu

# The folder goes in front of the environment, which stays as it is.
$(BUILD)/newest/installed: .ci/newest-transformers.txt | $(ENVIRONMENT)
	rm -rf $(@D)
	$(PYTHON) -m pip install --no-deps --target $(@D) -r $<
	touch $@

test-newest: build $(BUILD)/newest/installed
	PYTHONPATH="$(abspath $(BUILD))/newest" $(PYTEST) tests/test_transformers.py \
		tests/test_experts_hook.py tests/test_config.py tests/test_hub.py tests/test_stock_loading.py \
		tests/test_every_family.py tests/test_device_map.py tests/test_graph_decoding.py tests/test_saving.py

# vLLM pins its own torch. It finds the plugin by its entry point, so the package is installed.
test-vllm: VLLM_VERSION = $(shell sed -n 's/^VLLM_VERSION = //p' python/moefuse/integrations/_vllm/__init__.py)
test-vllm:
	python3 -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --only-binary vllm vllm==$(VLLM_VERSION) pytest . \
		-C build-dir=$(BUILD)/vllm -C cmake.define.MOEFUSE_CUDA=OFF
	MOEFUSE_REQUIRE_VECTORS=1 $(VLLM_VENV)/bin/python -m pytest -q $(PYTEST_ARGS) \
		-o pythonpath=tests tests/vllm_engine

test-sglang: SGLANG_VERSION = $(shell sed -n 's/^SGLANG_VERSION = //p' python/moefuse/integrations/_sglang/__init__.py)
test-sglang:
	python3 -m venv $(SGLANG_VENV)
	$(SGLANG_VENV)/bin/python -m pip install --no-warn-conflicts -r .ci/sglang.txt . \
		-C build-dir=$(BUILD)/sglang -C cmake.define.MOEFUSE_CUDA=OFF
	$(SGLANG_VENV)/bin/python -m pip install --no-deps --only-binary sglang sglang==$(SGLANG_VERSION)
	$(SGLANG_VENV)/bin/python -m pytest -q $(PYTEST_ARGS) -o pythonpath=tests tests/sglang_engine

# Without torch's cache, each tensor is an allocation of its own, whose bounds memcheck knows.
# initcheck must also watch torch's kernels, which write the inputs.
sanitize: build
	for tool in $(SANITIZER_TOOLS); do \
		filter=$$([ $$tool = initcheck ] || echo --kernel-name kns=moefuse); \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--report-api-errors no $$filter $(PYTEST) -m 'gpu and sanitize' || exit; \
	done

# Works on a copy of the package, so that the usual binding stays as it is. ASan holds freed memory
# back, which the test of flat memory would take for a leak.
asan: $(ENVIRONMENT)
	rm -rf $(BUILD)/asan/python
	mkdir -p $(BUILD)/asan
	tar -c --exclude='*.so' python | tar -x -C $(BUILD)/asan
	$(CONFIGURE) -B $(BUILD)/asan -DMOEFUSE_CUDA=OFF -DMOEFUSE_SANITIZE=ON \
		-DMOEFUSE_PACKAGE_DIR="$(abspath $(BUILD))/asan/python/moefuse"
	cmake --build $(BUILD)/asan -j $(JOBS)
	ctest --test-dir $(BUILD)/asan --output-on-failure
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=16 \
		$(PYTEST) --capture=sys -o pythonpath="$(BUILD)/asan/python tests" -m 'not gpu' \
		-k 'not host_memory_stays_flat'

test-install: $(ENVIRONMENT)
	.ci/check-install $(PYTHON)

lint: configure
	clang-format --dry-run --Werror $(CXX_FILES)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	run-clang-tidy -quiet -j $(JOBS) -p $(BUILD) '\.cpp$$'

clean:
	rm -rf $(BUILD) python/moefuse/*.so
