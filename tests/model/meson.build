check_model = find_program('check-model')

# Each model, and what spin must report when one of its rules is left out.
broken = 'assertion violated'
stuck = 'invalid end state'
foreach model, rules : {
  'mailbox': {
    'IDLE_EXCHANGE': broken,
    'POKE_BIT': broken,
    'SECOND_LOOK': broken,
    'HAND_BACK': broken,
    'PIN': broken,
    'ROOM_FENCE': stuck,
  },
  'parking': {
    'LAST_LOOK': broken,
    'QUEUE_FENCE': broken,
    'BLOCKED_FENCE': broken,
    'POKE': broken,
    'SELF_WAKE': broken,
    'WATCHER_CALL': broken,
    'ALARM': broken,
    'WANTED': broken,
  },
  'ring': {
    'SECOND_LOOK': broken,
    'READER_FENCE': broken,
    'WRITER_FENCE': broken,
    'ROOM_LOOK': stuck,
    'ROOM_BELL': stuck,
    'EMPTY_CHECK': broken,
    'OFFER_SWAP': broken,
    'LATE_LOOK': broken,
    'SOCKET_COUNT': broken,
    'DRAIN': broken,
  },
  'cast': {
    'SEQUENCE': broken,
    'RESEND_ORDER': broken,
    'DEPTH': stuck,
    'CLOSED_ANSWER': stuck,
    'REPORT_AGAIN': stuck,
    'CANCEL_RESEND': stuck,
    'BARRIER': broken,
    'EPOCH': broken,
  },
  'drop': {
    'CLOSED_CHECK': broken,
    'EXPORT_FIRST': broken,
    'STALL_REFUSAL': broken,
    'CUT': broken,
    'AWAITING': broken,
    'DRAIN': stuck,
    'IMPORT_HOLD': broken,
    'PIN_STEP': broken,
  },
  'shortcut': {
    'RECALL': broken,
    'SUBMIT_COUNT': broken,
    'LATE_END': broken,
    'ADOPTION': broken,
    'SECOND_PUMP': broken,
  },
}
  source = files(model + '.pml')
  test(model + '-model', check_model, args: source, suite: 'model', timeout: 120)
  foreach rule, fault : rules
    test(
      model + '-model-fails-without-' + rule.to_lower().replace('_', '-'),
      check_model,
      args: [source, rule, fault],
      suite: 'model',
      timeout: 120,
    )
  endforeach
endforeach
