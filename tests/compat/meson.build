test(
  'compat',
  executable(
    'test-compat',
    'checkpoint.c',
    c_args: '-DSTORED="@0@"'.format(meson.current_source_dir() / 'stored'),
    dependencies: [test_support_dep, covey_dep],
  ),
)
