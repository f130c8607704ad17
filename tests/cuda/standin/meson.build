cuda_standin = shared_library(
  'cuda',
  files('devices.c', 'memory.c', 'streams.c'),
  # Of the library it takes only the host's loops, to imitate the kernels of sweeps and patches.
  link_with: objects,
  c_args: ['-Wno-unused-parameter', cuda_header_args],
  include_directories: private_includes,
  dependencies: dependency('threads'),
  soversion: 1,
)

# A test with this in its environment, and `cuda_standin` in its `depends`, finds two GPUs.
cuda_standin_path = 'LD_LIBRARY_PATH=' + meson.current_build_dir()
