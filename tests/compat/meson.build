# One MESSAGE(prefix) for each message of proto/.
message_list = custom_target(
  input: [public_proto_headers, wire_proto_headers],
  output: 'messages.def',
  command: ['sed', '-n', 's/^extern const ProtobufCMessageDescriptor *//; T; s/__descriptor;/)/; s/^/MESSAGE(/p', '@INPUT@'],
  capture: true,
)

test(
  'compat',
  executable(
    'test-compat',
    files('checkpoint.c', 'connections.c', 'data_port.c', 'handovers.c', 'messages.c', 'stored.c'),
    '../../launcher/session.c',
    message_list,
    c_args: '-DRECORD="@0@"'.format(meson.current_source_dir() / 'record'),
    link_args: ['-Wl,--wrap=stream_open', '-Wl,--wrap=covey_lane_failed'],
    dependencies: [test_support_dep, covey_internal_dep],
  ),
  timeout: 120,
)
