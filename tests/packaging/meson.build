# An instrumented library does not link into an ordinary program.
if get_option('b_sanitize') != 'none' or get_option('b_coverage')
  subdir_done()
endif

check = find_program('check')
foreach name : ['headers', 'exports', 'dlopen', 'protos', 'static', 'backend', 'cmake', 'subproject', 'deb', 'bundle']
  test(
    'packaging-' + name,
    check,
    args: [meson.project_build_root(), name],
    suite: 'slow',
    timeout: 200,
  )
endforeach
