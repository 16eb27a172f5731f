# All that a build needs, from conda-forge and without root. `./dev conda` and `./dev wheel` use it.
# The libraries are not pinned, so that CI meets each new release.
name: refold
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx
  - sysroot_linux-64=2.28
  - cmake>=3.25
  - ninja
  - ccache
  - pkg-config
  - python=3.13
  - fmt
  - spdlog>=1.17
  - libzip
  - simdjson
  - cli11
  - eigen
  - libmd
  - nlohmann_json
  - tsl_robin_map
  - xxhash
  - gtest
  - gmock
  - benchmark
  # For the wheel.
  - auditwheel
  - nanobind>=2.4
  - patchelf
  - python-build
  - scikit-build-core>=0.11
  - wheel
