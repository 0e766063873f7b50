# Wheels for each CUDA version, without a container engine. micromamba must be on the PATH.
FLAVOURS ?= cu12 cu13
PYTHONS ?= $(PYTHON)

CUDA_cu12 := 12.9
CUDA_cu13 := 13.0
# sm_86 and sm_89 run the code for sm_80. Its PTX serves any card that is not listed.
WHEEL_ARCHITECTURES := 80;90a-real;100-real;120-real

# `enable()` has a compiled path for each of these. The operators are built against the first.
TORCH_RELEASES ?= 2.14 2.13 2.12 2.11 2.10
TORCH_DIRS = $(abspath $(TORCH_RELEASES:%=build/torch-%/torch))

TOOLCHAIN = $(abspath build/$*/toolchain)
HOST_COMPILER = $(TOOLCHAIN)/bin/x86_64-conda-linux-gnu-g++
PACKAGER := $(abspath build/packager)/bin
WITH_TOOLCHAIN = PATH="$(PACKAGER):$$PATH" CXX=$(HOST_COMPILER) CUDAHOSTCXX=$(HOST_COMPILER) \
  LDFLAGS='-static-libstdc++ -static-libgcc'

.PHONY: wheels
.PRECIOUS: build/%/toolchain build/torch-%/torch

wheels: $(FLAVOURS:%=wheels-%)

build/packager:
	$(PYTHON) -m venv $@
	$(PACKAGER)/pip install --quiet 'cmake>=3.26' ninja auditwheel patchelf wheel

build/torch-%/torch: | build/packager
	$(PACKAGER)/pip install --quiet --no-deps --no-compile --target $(@D) 'torch==$*.*'

build/%/toolchain:
	micromamba create --yes --quiet --prefix $(TOOLCHAIN) --file tools/toolchain.yml cuda-version=$(CUDA_$*)

# The kernels, compiled once for all Pythons.
library-%: build/%/toolchain build/packager $(TORCH_RELEASES:%=build/torch-%/torch)
	$(WITH_TOOLCHAIN) cmake -S . -B build/$*/objects -G Ninja \
	  -DCMAKE_CUDA_COMPILER=$(TOOLCHAIN)/bin/nvcc '-DCMAKE_CUDA_ARCHITECTURES=$(WHEEL_ARCHITECTURES)' \
	  -DFUSEWRIGHT_TORCH_DIR=$(firstword $(TORCH_DIRS)) "-DFUSEWRIGHT_OTHER_TORCH_DIRS=$$(echo $(TORCH_DIRS) | tr ' ' ';')"
	$(PACKAGER)/cmake --build build/$*/objects
	rm -rf build/$*/library
	$(PACKAGER)/cmake --install build/$*/objects --prefix build/$*/library --strip
	$(PACKAGER)/patchelf --remove-rpath build/$*/library/lib/libfusewright.so.2
	$(PACKAGER)/patchelf --set-rpath '$$ORIGIN:$$ORIGIN/../../torch/lib' build/$*/library/lib/libfusewright_*.so

wheels-%: library-%
	rm -rf build/$*/built build/$*/audited
	for python in $(PYTHONS); do \
	  python=$$(command -v $$python) && $(WITH_TOOLCHAIN) FUSEWRIGHT_LIBRARY=$(abspath build/$*/library) \
	    $$python -m pip wheel --quiet --no-deps --wheel-dir build/$*/built . || exit; \
	done
	$(WITH_TOOLCHAIN) auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --exclude libtorch_cpu.so --exclude libc10.so \
	  --wheel-dir build/$*/audited build/$*/built/*.whl
	$(MAKE) tag-$*

# Gives the audited wheels their local version. Those for CUDA 12 also go to dist/pypi without one.
tag-%: build/packager
	$(PACKAGER)/python tools/tag_wheels.py $* dist build/$*/audited/*.whl
	$(if $(filter cu12,$*),mkdir -p dist/pypi && cp build/$*/audited/*.whl dist/pypi)
