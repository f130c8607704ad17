project(
  'covey',
  'c',
  version: '0.2.0',
  meson_version: '>=0.61',
  default_options: ['c_std=gnu11', 'warning_level=2', 'optimization=2', 'debug=true'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DPROJECT_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments('-Wshadow', '-Wmissing-prototypes', '-Wno-format-truncation'),
  language: 'c',
)
# The unwinder of crash reports, without one more library for every proc to load.
add_project_link_arguments(cc.get_supported_link_arguments('-static-libgcc'), language: 'c')

protobuf_c = dependency('libprotobuf-c')
jansson = dependency('jansson')
libraries = [
  protobuf_c,
  jansson,
  dependency('threads'),
  dependency('libevent_core'),
  dependency('libevent_pthreads'),
  cc.find_library('dl', required: false),
  cc.find_library('m', required: false),
]

# These are loaded at first use (runtime/base/library.h), so only their headers are needed here.
openssl = dependency('openssl', version: '>=3.0')
loaded_libraries = [openssl.partial_dependency(compile_args: true)]

public_includes = include_directories('include', 'proto')
private_includes = [public_includes, include_directories('.', 'runtime')]

install_dirs = {'bin': get_option('bindir'), 'lib': get_option('libdir'), 'include': get_option('includedir')}
if get_option('python')
  assert(meson.version().version_compare('>=1.3'), 'the Python package needs meson 1.3, which pip brings')
  python = import('python').find_installation(pure: false)
  # The package is a prefix of its own, with the command, the library and the headers.
  package = python.get_install_dir() / 'covey'
  install_dirs = {'bin': package / 'bin', 'lib': package / 'lib', 'include': package / 'include'}
endif

# Each folder adds to these.
sources = []
library_args = []

subdir('proto')
subdir('runtime')
subdir('rdma')
subdir('actors')

# Python loads its copy late, when other libraries may have used up the static TLS space.
if not get_option('python')
  library_args += '-ftls-model=initial-exec'
else
  library_args += '-DFOR_PYTHON=1'
endif
library_args += '-DBUNDLED_OPENSSL=@0@'.format(get_option('bundled_openssl').to_int())

objects = static_library(
  'covey-internal',
  sources,
  public_proto_headers,
  wire_protos,
  c_args: [library_args, '-fno-plt', '-fno-semantic-interposition'],
  gnu_symbol_visibility: 'hidden',
  include_directories: private_includes,
  dependencies: [libraries, loaded_libraries],
  pic: true,
)

# The generated code of the installed .proto files is exported: users' own messages refer to it.
proto_objects = static_library(
  'covey-proto',
  public_protos,
  include_directories: public_includes,
  dependencies: protobuf_c,
  pic: true,
)

version_parts = meson.project_version().split('.')
library_kind = {
  'version': meson.project_version(),
  # A minor release may change the ABI.
  'soversion': '@0@.@1@'.format(version_parts[0], version_parts[1]),
}
if get_option('python')
  # A wheel cannot hold the links that a versioned library has.
  library_kind = {'sources': files('bindings/python/abandon.c', 'bindings/python/signals.c')}
endif

libcovey = shared_library(
  'covey',
  link_whole: [objects, proto_objects],
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'libcovey.map', '-Wl,-z,nodelete', '-Wl,-Bsymbolic-functions'],
  link_depends: 'libcovey.map',
  include_directories: public_includes,
  dependencies: libraries,
  install: true,
  install_dir: install_dirs['lib'],
  kwargs: library_kind,
)

# What a user's program gets.
covey_dep = declare_dependency(
  link_with: libcovey,
  include_directories: public_includes,
  sources: public_proto_headers,
  dependencies: [protobuf_c, dependency('threads')],
  variables: {'protodir': proto_root},
)

# For the `covey` command, and for tests that look inside.
covey_internal_dep = declare_dependency(
  link_with: [objects, proto_objects],
  include_directories: private_includes,
  compile_args: library_args,
  sources: [public_proto_headers, wire_proto_headers],
  dependencies: [libraries, loaded_libraries],
)

install_subdir('include/covey', install_dir: install_dirs['include'])
if not get_option('python')
  subdir('packaging')
endif

# Another project's build wants only the library.
if meson.is_subproject()
  subdir_done()
endif

subdir('bench')
subdir('launcher')
# The test of the version keeps meson from warning of that folder's newer features.
if get_option('python') and meson.version().version_compare('>=1.3')
  subdir('bindings/python')
else
  subdir('examples')
  subdir('tests')
endif
