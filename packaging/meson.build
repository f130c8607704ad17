# What users link: the static library and covey.pc.

static_archive = custom_target(
  input: [objects, proto_objects],
  output: 'libcovey.a',
  command: [
    find_program('make-archive'),
    find_program('ld'),
    find_program('objcopy'),
    find_program('ar'),
    '@OUTPUT@',
    '@INPUT@',
  ],
  build_by_default: true,
  install: true,
  install_dir: get_option('libdir'),
)

covey_static_dep = declare_dependency(
  link_with: static_archive,
  include_directories: public_includes,
  sources: public_proto_headers,
  dependencies: libraries,
  variables: {'protodir': proto_root},
)

meson.override_dependency('covey', covey_dep, static: false)
meson.override_dependency('covey', covey_static_dep, static: true)

import('pkgconfig').generate(
  libcovey,
  description: 'An actor runtime with a one-sided tensor transport',
  requires: protobuf_c,
  libraries_private: libraries,
  variables: {'protodir': '${includedir}'},
  uninstalled_variables: {'protodir': proto_root},
)
