sources += files(
  'copy.c',
  'handle.c',
  'layout.c',
  'lock.c',
  'owner.c',
  'parcel.c',
  'shared.c',
  'spans.c',
  'transport_op.c',
)
