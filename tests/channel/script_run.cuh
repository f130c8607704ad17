/* The kernel's side of script.h. */
#pragma once

#include "tests/channel/pattern.h"
#include "tests/channel/script.h"

#include <covey/device.cuh>

COVEY_DEVICE_FN void script_touch(const script_line *line, covey_status *status)
{
    for (uint64_t i = covey_block_rank(); i < line->bytes; i += covey_block_size()) {
        if (line->action != DO_CHECK)
            line->data[i] = line->action == DO_FILL ? pattern_at(line->value + i) : 0xEE;
        else if (((volatile uint8_t *)line->data)[i] != pattern_at(line->value + i))
            *status = COVEY_CORRUPT;
    }
}

COVEY_DEVICE_FN covey_status script_call(covey_device_channel *channel, script_line *line,
                                         covey_device_op *drain)
{
    covey_device_op op;
    switch (line->action) {
    case DO_SEND:
        return covey_device_send(channel, line->data, line->bytes, line->timeout);
    case DO_SEND_REGISTERED:
        return covey_device_send_registered(channel, line->data, line->bytes, line->timeout);
    case DO_POST:
        COVEY_TRY(covey_device_send_registered_init(channel, line->data, line->bytes, 0, &op));
        while (line->step < COVEY_STEP_DONE)
            COVEY_TRY(covey_device_progress(&op, &line->step));
        return COVEY_OK;
    case DO_DRAIN:
        return covey_device_drain(channel, line->timeout);
    case DO_PEEK_DRAIN:
        COVEY_TRY(covey_device_drain_init(channel, line->timeout, drain));
        return covey_device_progress(drain, &line->step);
    case DO_FINISH:
        return covey_device_finish(drain);
    case DO_RECEIVE:
        return covey_device_receive(channel, line->data, line->bytes, line->timeout);
    case DO_PUT:
        return covey_device_put(channel, line->data, line->bytes, line->offset, line->value,
                                line->timeout);
    default:
        return covey_device_wait_signal(channel, line->value, line->timeout);
    }
}

/* The last thread reports, since the first is the one that the calls single out. */
COVEY_DEVICE_FN void script_run(covey_device_channel *channel, script *lines)
{
    covey_device_op drain = covey_device_describe(NULL, 0, NULL, 0);
    bool reports = covey_block_rank() == covey_block_size() - 1;
    for (uint64_t i = 0, count = lines->count; i < count; i++) {
        script_line line = lines->lines[i];
        covey_block_sync();
        if (line.action <= DO_SPOIL) {
            script_touch(&line, &lines->lines[i].status);
        } else {
            line.status = script_call(channel, &line, &drain);
            if (reports)
                lines->lines[i] = line;
        }
        covey_block_sync();
        if (reports)
            covey_block_release(&lines->done, i + 1);
    }
}
