bench_sources += files('bulk.c', 'growth.c', 'local.c', 'remote.c', 'scaling.c', 'stage.c')
bench_sources += custom_target(
  input: 'bench.proto',
  output: ['bench.pb-c.c', 'bench.pb-c.h'],
  command: [protoc, '-I', meson.current_source_dir(), '-I', proto_root, '--c_out', '@OUTDIR@', 'bench.proto'],
)
