#include "actors/cast/subtotals.h"

#include "actors/shape/view.h"
#include "base/list.h"

#include <string.h>

typedef struct {
    Wire__Subtotal message; /* points to the values of `total` */
    values_total total;
} owned_subtotal;

static values_total *total_of(Wire__Subtotal *message)
{
    return &CONTAINER_OF(message, owned_subtotal, message)->total;
}

static void subtotal_free(Wire__Subtotal *message)
{
    values_clear(total_of(message));
    free(message);
}

bool subtotal_is_sound(const Wire__Subtotal *subtotal)
{
    uint32_t count = subtotal->count;
    return subtotal->values && count && !(count & (count - 1)) && subtotal->first % count == 0 &&
           (uint64_t)subtotal->first + count <= MESH_RANKS;
}

/* Folds the subtotal after `at` into that one. They have one shape, so this cannot fail. */
static void fold_next(subtotal_set *set, covey_reduction reduction, size_t at)
{
    Wire__Subtotal **all = set->items, *next = all[at + 1];
    (void)values_fold(total_of(all[at]), reduction, next->values);
    all[at]->count += next->count;
    subtotal_free(next);
    set->count--;
    memmove(all + at + 1, all + at + 2, (set->count - at - 1) * sizeof *all);
}

static bool are_halves(const Wire__Subtotal *left, const Wire__Subtotal *right)
{
    return left->count == right->count && left->first + left->count == right->first &&
           left->first % (2 * left->count) == 0;
}

/* Where it belongs in the set, which then has room for it. */
static covey_status place_find(subtotal_set *set, const Wire__Subtotal *more, size_t *place)
{
    size_t at = set->count;
    while (at && set->items[at - 1]->first + set->items[at - 1]->count > more->first)
        at--;
    if (at < set->count && set->items[at]->first < more->first + more->count)
        return fail(COVEY_CORRUPT, "a reply to the reduction came twice");
    if (set->count)
        COVEY_TRY(values_check_alike(set->items[0]->values, more->values));
    if (set->count == set->capacity && !array_grow(&set->items, &set->capacity, sizeof *set->items))
        return fail_no_memory();
    *place = at;
    return COVEY_OK;
}

/* Takes over `total`, even on failure. */
static covey_status subtotals_take(subtotal_set *set, covey_reduction reduction, uint32_t first,
                                   uint32_t count, values_total *total)
{
    owned_subtotal *made = malloc(sizeof *made);
    if (!made) {
        values_clear(total);
        return fail_no_memory();
    }
    *made = (owned_subtotal){WIRE__SUBTOTAL__INIT, *total};
    made->message.first = first;
    made->message.count = count;
    made->message.values = &made->total.values;
    size_t at = 0;
    covey_status status = place_find(set, &made->message, &at);
    if (status != COVEY_OK) {
        subtotal_free(&made->message);
        return status;
    }
    Wire__Subtotal **all = set->items;
    memmove(all + at + 1, all + at, (set->count++ - at) * sizeof *all);
    all[at] = &made->message;
    for (;;) {
        if (at && are_halves(all[at - 1], all[at]))
            at--;
        else if (at + 1 == set->count || !are_halves(all[at], all[at + 1]))
            return COVEY_OK;
        fold_next(set, reduction, at);
    }
}

covey_status subtotals_add(subtotal_set *set, covey_reduction reduction, const Wire__Subtotal *more)
{
    values_total copy = {0};
    COVEY_TRY(values_fold(&copy, reduction, more->values));
    return subtotals_take(set, reduction, more->first, more->count, &copy);
}

covey_status subtotals_add_reply(subtotal_set *set, covey_reduction reduction, uint32_t index,
                                 const message_view *reply)
{
    values_total copy = {0};
    COVEY_TRY(values_fold_view(&copy, reduction, reply));
    return subtotals_take(set, reduction, index, 1, &copy);
}

/* What is left is a subtree for each bit of the number of ranks. The smallest are folded first. */
const Covey__Values *subtotals_finish(subtotal_set *set, covey_reduction reduction)
{
    while (set->count > 1)
        fold_next(set, reduction, set->count - 2);
    return set->count ? set->items[0]->values : NULL;
}

void subtotals_clear(subtotal_set *set)
{
    for (size_t i = 0; i < set->count; i++)
        subtotal_free(set->items[i]);
    free(set->items);
    *set = (subtotal_set){0};
}
