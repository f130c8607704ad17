# No extension module: ctypes loads this copy of the library, so one wheel serves every Python.
shared_library(
  'covey-python',
  'abandon.c',
  'signals.c',
  link_whole: [objects, proto_objects],
  link_args: ['-Wl,--version-script=' + meson.project_source_root() / 'libcovey.map', '-Wl,-z,nodelete', '-Wl,-Bsymbolic-functions'],
  include_directories: public_includes,
  dependencies: libraries,
  install: true,
  install_tag: 'python-runtime',
)

import('python').find_installation().install_sources(
  'covey/__init__.py',
  'covey/_dlpack.py',
  'covey/_errors.py',
  'covey/_future.py',
  'covey/_hub.py',
  'covey/_lifetime.py',
  'covey/_memory.py',
  'covey/_native.py',
  'covey/_plan.py',
  'covey/_state.py',
  'covey/_storages.py',
  'covey/_streams.py',
  'covey/_torch.py',
  'covey/_transport.py',
  'covey/_weights.py',
  'covey/py.typed',
  subdir: 'covey',
)
