/* Checking a collective's arguments, and putting it into words. */
#include "rdma/collective/collective.h"

#include "base/status.h"
#include "rdma/collective/reduce.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static const struct {
    const char *name;
    bool to_has_all, from_has_all; /* a block for each member */
    bool reduces;
} kinds[] = {
    [COLLECTIVE_BARRIER] = {"barrier", false, false, false},
    [COLLECTIVE_BROADCAST] = {"broadcast", false, false, false},
    [COLLECTIVE_ALL_GATHER] = {"all-gather", true, false, false},
    [COLLECTIVE_ALL_TO_ALL] = {"all-to-all", true, true, false},
    [COLLECTIVE_REDUCE_SCATTER] = {"reduce-scatter", false, true, true},
    [COLLECTIVE_ALL_REDUCE] = {"all-reduce", false, false, true},
    [COLLECTIVE_CATCH_UP] = {"catch-up", false, false, false},
};

const char *header_describe(const round_header *header, char text[HEADER_TEXT_BYTES])
{
    static const char *const reductions[] = {"", "sum", "minimum", "maximum", "mean"};
    if (!header->kind || header->kind > COLLECTIVE_CATCH_UP || header->reduction > REDUCE_MEAN ||
        !covey_dtype_name(header->dtype))
        return "unknown collective";
    char details[48] = "";
    if (kinds[header->kind].reduces)
        (void)snprintf(details, sizeof details, ", as the %s of %s", reductions[header->reduction],
                       covey_dtype_name(header->dtype));
    else if (header->kind == COLLECTIVE_BROADCAST)
        (void)snprintf(details, sizeof details, " from member %u", header->root);
    if (header->kind == COLLECTIVE_BARRIER)
        return kinds[header->kind].name;
    (void)snprintf(text, HEADER_TEXT_BYTES, "%s of %" PRIu64 " bytes%s%s", kinds[header->kind].name,
                   header->bytes, header->on_gpu ? " on a GPU" : "", details);
    return text;
}

static covey_status reduction_check(const collective_request *request, uint64_t element_bytes)
{
    const char *name = covey_dtype_name(request->dtype);
    if (!dtype_is_reducible(request->dtype))
        return fail(COVEY_INVALID, "%s cannot be reduced: use F64, F32, F16, BF16 or an integer",
                    name ? name : "an unknown dtype");
    if (request->reduction < REDUCE_SUM || request->reduction > REDUCE_MEAN)
        return fail(COVEY_INVALID,
                    "the reduction is %d, not COVEY_SUM, COVEY_MEAN, COVEY_MIN or COVEY_MAX",
                    request->reduction);
    if (((uintptr_t)request->to | (uintptr_t)request->from) & (element_bytes - 1))
        return fail(COVEY_INVALID, "`to` or `from` is not aligned for %s", name);
    return COVEY_OK;
}

/* The smaller may be this member's block of the larger, and equal ones may be the same. */
static covey_status overlap_check(const collective *self, uint64_t to_bytes, uint64_t from_bytes)
{
    uintptr_t to = (uintptr_t)self->to, from = (uintptr_t)self->from;
    uint64_t own = self->messages->rank * self->header.bytes;
    bool in_place =
        to + (to_bytes > from_bytes ? own : 0) == from + (from_bytes > to_bytes ? own : 0);
    if (in_place || to >= from + from_bytes || from >= to + to_bytes)
        return COVEY_OK;
    return fail(COVEY_INVALID, "`to` and `from` overlap, and not as this %s can work in place",
                kinds[self->header.kind].name);
}

static covey_status memory_check(collective *self, uint64_t to_bytes, uint64_t from_bytes)
{
    if (!self->to || !self->from)
        return fail(COVEY_INVALID, "the memory of the %s is NULL", kinds[self->header.kind].name);
    COVEY_TRY(overlap_check(self, to_bytes, from_bytes));
    covey_device to, from;
    COVEY_TRY(gpu_locate(self->to, to_bytes, &to));
    COVEY_TRY(gpu_locate(self->from, from_bytes, &from));
    if (to != from)
        return fail(COVEY_INVALID, "`to` and `from` are on different devices");
    if (to != COVEY_HOST && to != self->messages->device)
        return fail(COVEY_INVALID,
                    "the memory is on GPU %d: join with that as the group's `device`",
                    to - COVEY_GPU(0));
    self->header.on_gpu = to != COVEY_HOST;
    self->gpus = gpu_bit(to);
    return COVEY_OK;
}

static covey_status state_check(collective *self, const collective_request *request)
{
    if (!request->version || (request->count && !request->parts))
        return fail(COVEY_INVALID, "the version or the list of parts is NULL");
    self->version = request->version;
    for (const covey_extent *part = request->parts; self->parts.count < request->count; part++) {
        covey_device device = COVEY_HOST;
        if ((part->bytes && !part->data) || part->bytes > INT64_MAX - self->header.bytes)
            return fail(COVEY_INVALID, "part %zu is NULL or too large", self->parts.count);
        if (part->bytes)
            COVEY_TRY(gpu_locate(part->data, part->bytes, &device));
        COVEY_TRY(ARRAY_ADD(&self->parts, *part));
        self->header.bytes += part->bytes;
        self->gpus |= gpu_bit(device);
    }
    return COVEY_OK;
}

covey_status collective_init(collective *self, exchange *messages,
                             const collective_request *request)
{
    collective_kind kind = request->kind;
    *self = (collective){.messages = messages,
                         .header.kind = (uint8_t)kind,
                         .pattern = kind == COLLECTIVE_CATCH_UP ? COLLECTIVE_BARRIER : kind,
                         .to = request->to,
                         .from = request->from};
    if (kind == COLLECTIVE_CATCH_UP)
        return state_check(self, request);
    uint64_t element_bytes = covey_dtype_bits(request->dtype) / 8, all;
    if (kinds[kind].reduces)
        COVEY_TRY(reduction_check(request, element_bytes));
    if (request->root >= messages->ranks)
        return fail(COVEY_INVALID, "the root is %zu, but the group has %u members", request->root,
                    messages->ranks);
    if (__builtin_mul_overflow(request->count, element_bytes * messages->ranks, &all) ||
        all > INT64_MAX)
        return fail(COVEY_INVALID, "the size of the %s is too large", kinds[kind].name);
    uint64_t bytes = self->header.bytes = request->count * element_bytes;
    self->header.dtype = (uint8_t)request->dtype;
    self->header.reduction = (uint8_t)request->reduction;
    self->header.root = self->root = (uint32_t)request->root;
    if (!bytes) {
        self->pattern = COLLECTIVE_BARRIER;
        return COVEY_OK;
    }
    return memory_check(self, kinds[kind].to_has_all ? all : bytes,
                        kinds[kind].from_has_all ? all : bytes);
}

void collective_clear(collective *self)
{
    if (self->header.kind == COLLECTIVE_CATCH_UP)
        free(self->to);
    free(self->copies.items);
    free(self->parts.items);
    *self = (collective){0};
}
