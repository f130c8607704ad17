param_server = executable(
  'param_server',
  'param_server.c',
  protoc_generator.process('server.proto'),
  dependencies: covey_dep,
)
