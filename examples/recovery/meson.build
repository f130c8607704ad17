recovery = executable(
  'recovery',
  'recovery.c',
  protoc_generator.process('recovery.proto'),
  dependencies: covey_dep,
)
