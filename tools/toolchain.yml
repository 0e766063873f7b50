# The compilers for wheels, with the oldest C library that manylinux_2_28 allows.
channels: [conda-forge]
dependencies:
  - gxx_linux-64=13
  - sysroot_linux-64=2.28
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-cudart-static
