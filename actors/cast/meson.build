sources += files(
  'cast.c',
  'cast_future.c',
  'cast_order.c',
  'cast_room.c',
  'cast_route.c',
  'cast_tree.c',
  'dead_agents.c',
  'gather.c',
  'recall.c',
  'relay.c',
  'relay_branch.c',
  'relay_report.c',
)
