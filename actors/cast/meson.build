sources += files(
  'branch.c',
  'flow.c',
  'gather.c',
  'history.c',
  'order.c',
  'relay.c',
  'report.c',
  'results.c',
  'route.c',
  'sender.c',
  'subtotals.c',
  'tree.c',
)
