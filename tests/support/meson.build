test_support = static_library(
  'test-support',
  files('assert.c', 'files.c', 'main.c', 'process.c', 'random.c', 'sanitizers.c'),
  include_directories: private_includes,
  dependencies: criterion,
)

# Goes with covey_dep or covey_internal_dep. Linked whole, so that its `main` replaces Criterion's.
test_support_dep = declare_dependency(
  link_whole: test_support,
  include_directories: private_includes,
  dependencies: criterion,
)

test('support', executable('test-support', 'test_support.c', dependencies: [test_support_dep, covey_dep]))
