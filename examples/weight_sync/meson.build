weight_sync = executable(
  'weight_sync',
  'weight_sync.c',
  protoc_generator.process('sync.proto'),
  dependencies: covey_dep,
)
