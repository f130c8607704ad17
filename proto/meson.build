protoc = find_program('protoc-c')
proto_root = meson.current_source_dir()
protoc_command = [protoc, '-I', proto_root, '--c_out', meson.current_build_dir()]

subdir('covey')
subdir('wire')
