install_subdir(
  'covey',
  install_dir: python.get_install_dir(),
  exclude_directories: ['__pycache__', 'actor/__pycache__', 'rdma/__pycache__', 'vllm/__pycache__'],
)

configure_file(
  input: 'covey.pc.in',
  output: 'covey.pc',
  configuration: {'version': meson.project_version()},
  install_dir: install_dirs['lib'] / 'pkgconfig',
)

# On the limited API, so that one build serves every Python. It shares libcovey with ctypes.
python.extension_module(
  '_core',
  'actor/handle.c',
  'actor/inbox.c',
  'actor/life.c',
  'actor/module.c',
  'actor/port.c',
  'actor/target.c',
  'actor/work.c',
  public_proto_headers,
  limited_api: '3.10',
  link_with: libcovey,
  include_directories: public_includes,
  dependencies: [protobuf_c.partial_dependency(compile_args: true), dependency('threads')],
  install: true,
  install_rpath: '$ORIGIN/../lib',
  subdir: 'covey/actor',
)
