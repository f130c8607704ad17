sources += files(
  'copy.c',
  'handle.c',
  'layout.c',
  'liveness_page.c',
  'lock.c',
  'operation.c',
  'owner.c',
  'parcel.c',
  'shared.c',
  'spans.c',
)
