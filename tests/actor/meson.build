probe_proto = custom_target(
  input: 'probe.proto',
  output: ['probe.pb-c.c', 'probe.pb-c.h'],
  command: [protoc, '-I', meson.current_source_dir(), '-I', proto_root, '--c_out', '@OUTDIR@', 'probe.proto'],
)
probe_dep = declare_dependency(
  link_with: static_library(
    'probe',
    'probe.c',
    probe_proto,
    public_proto_headers,
    include_directories: private_includes,
  ),
  sources: probe_proto[1],
  include_directories: [private_includes, include_directories('.')],
)

# These hold wherever the callee is, so the job suite runs them too.
probe_tests = files('rig.c', 'test_calls.c', 'test_outbox.c')

test(
  'actor',
  executable(
    'test-actor',
    probe_tests,
    'test_async.c',
    'test_chains.c',
    'test_interrupts.c',
    'test_local.c',
    'test_local_transport.c',
    'test_macros.c',
    'test_mistakes.c',
    'test_threads.c',
    c_args: [
      '-DSOURCE_ROOT="@0@"'.format(meson.project_source_root()),
      '-DBUILD_ROOT="@0@"'.format(meson.project_build_root()),
    ],
    dependencies: [test_support_dep, probe_dep, covey_dep],
  ),
  timeout: 300,
)
static_library('right-handler', 'wrong_handler.c', 'ignored_send.c', dependencies: covey_dep)
