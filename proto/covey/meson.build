# Installed: users' own messages import these.
public_protos = []
public_proto_headers = []
foreach name : ['actor', 'tensors', 'transport']
  generated = custom_target(
    input: name + '.proto',
    output: [name + '.pb-c.c', name + '.pb-c.h'],
    command: [protoc_command, meson.current_source_dir() / name + '.proto'],
    install: true,
    install_dir: [false, install_dirs['include'] / 'covey'],
  )
  public_protos += generated
  public_proto_headers += generated[1]
  install_data(name + '.proto', install_dir: install_dirs['include'] / 'covey')
endforeach
