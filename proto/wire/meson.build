# What Covey's processes say to each other. Fields are added, never renumbered.
wire_protos = []
wire_proto_headers = []
foreach name : ['channel', 'cuda', 'group', 'inspect', 'job', 'launch', 'liveness', 'transport', 'verbs', 'weights']
  generated = custom_target(
    input: name + '.proto',
    output: [name + '.pb-c.c', name + '.pb-c.h'],
    command: [protoc_command, meson.current_source_dir() / name + '.proto'],
  )
  wire_protos += generated
  wire_proto_headers += generated[1]
endforeach
