sources += files(
  'copy.c',
  'dependency.c',
  'handle.c',
  'layout.c',
  'owner.c',
  'parcel.c',
  'shared.c',
  'spans.c',
  'transport.c',
  'transport_op.c',
)
