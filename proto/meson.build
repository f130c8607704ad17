# protobuf-c 1.5 retires protoc-c, but Debian installs its plugin for protoc without protoc itself.
protoc = find_program('protoc', required: false)
if not protoc.found() or not find_program('protoc-gen-c', required: false).found()
  protoc = find_program('protoc-c')
endif
proto_root = meson.current_source_dir()
protoc_command = [protoc, '-I', proto_root, '--c_out', meson.current_build_dir()]

subdir('covey')
subdir('wire')
