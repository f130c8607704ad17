#include "actors/shape/view.h"
#include "tests/support/support.h"

#include <stdio.h>
#include <string.h>

/* The plain way: a list of ranks, with a list of sizes. */
typedef struct {
    uint32_t ranks[1296], count;
    uint32_t sizes[MESH_DIMENSIONS], dims;
} listed;

static void listed_slice(listed *list, uint32_t dimension, uint32_t start, uint32_t stop,
                         uint32_t step)
{
    uint32_t inner = 1, kept = 0;
    for (uint32_t i = dimension + 1; i < list->dims; i++)
        inner *= list->sizes[i];
    for (uint32_t i = 0; i < list->count; i++) {
        uint32_t coordinate = i / inner % list->sizes[dimension];
        if (coordinate >= start && coordinate < stop && (coordinate - start) % step == 0)
            list->ranks[kept++] = list->ranks[i];
    }
    list->sizes[dimension] = kept / (list->count / list->sizes[dimension]);
    list->count = kept;
}

static void change_at_random(test_random *random, view *shape, listed *list, unsigned serial)
{
    char text[128], name[DIMENSION_NAME_BYTES];
    uint32_t at = list->dims ? (uint32_t)random_below(random, list->dims) : 0,
             size = list->sizes[at];
    memcpy(name, shape->names[at], sizeof name);
    uint64_t kind = list->dims ? random_below(random, 8) : 0;
    uint32_t start = list->dims ? (uint32_t)random_below(random, size / 2 + 1) % size : 0;
    (void)snprintf(text, sizeof text, "d%u", serial);
    if (kind == 0 && shape->depth < VIEW_LEVELS) {
        assert_ok(view_flatten(shape, text));
        list->dims = 1;
        list->sizes[0] = list->count;
    } else if (kind == 1) {
        assert_ok(view_rename(shape, name, text));
    } else if (kind == 2) {
        (void)snprintf(text, sizeof text, "%s=%u", name, start);
        assert_ok(view_slice(shape, text));
        listed_slice(list, at, start, start + 1, 1);
        memmove(list->sizes + at, list->sizes + at + 1, (--list->dims - at) * sizeof size);
    } else if (kind <= 5 && kind > 2 && list->dims < MESH_DIMENSIONS) {
        uint32_t outer = 1 + (uint32_t)random_below(random, size);
        while (size % outer)
            outer--;
        (void)snprintf(text, sizeof text, "a%u=%u, b%u = %u", serial, outer, serial, size / outer);
        assert_ok(view_split(shape, name, text));
        memmove(list->sizes + at + 1, list->sizes + at, (list->dims++ - at) * sizeof size);
        list->sizes[at] = outer;
        list->sizes[at + 1] = size / outer;
    } else if (kind > 5) {
        uint32_t stop = size - (uint32_t)random_below(random, (size - start + 1) / 2);
        uint32_t step = 1 + (uint32_t)random_below(random, 3);
        (void)snprintf(text, sizeof text, "%s=%u:%u:%u", name, start, stop, step);
        assert_ok(view_slice(shape, text));
        listed_slice(list, at, start, stop, step);
    }
}

static void assert_same(const view *shape, const listed *list)
{
    assert_true(view_size(shape) == list->count && view_top(shape)->dims == list->dims);
    assert_true(memcmp(view_top(shape)->sizes, list->sizes, list->dims * sizeof(uint32_t)) == 0);
    for (uint32_t i = 0, found; i < list->count; i++) {
        assert_true(view_resolve(shape, i) == list->ranks[i]);
        assert_true(view_find(shape, list->ranks[i], &found) && found == i);
        uint32_t rank = 0;
        for (uint32_t d = 0; d < list->dims; d++)
            rank = rank * list->sizes[d] + view_coordinate(shape, i, d);
        assert_true(rank == i);
    }
}

Test(view, agrees_with_a_plain_list_of_ranks_also_after_travelling)
{
    test_random random = random_start();
    for (int round = 0; round < 1500; round++) {
        listed list = {.count = 1, .dims = 4};
        for (uint32_t i = 0; i < list.dims; i++)
            list.count *= list.sizes[i] = 1 + (uint32_t)random_below(&random, 6);
        for (uint32_t i = 0; i < list.count; i++)
            list.ranks[i] = i;
        uint32_t whole = list.count;
        char text[64];
        (void)snprintf(text, sizeof text, "w=%u,x=%u,y=%u,z=%u", list.sizes[0], list.sizes[1],
                       list.sizes[2], list.sizes[3]);
        view shape, travelled;
        assert_ok(view_make(NULL, text, &shape));
        for (unsigned step = 0; step < 12; step++) {
            change_at_random(&random, &shape, &list, step);
            assert_same(&shape, &list);
        }
        arena memory = {0};
        Wire__View *message;
        assert_ok(view_to_wire(&shape, &memory, &message));
        assert_ok(view_from_wire(message, whole, &travelled));
        assert_same(&travelled, &list);
        if (shape.depth == 1)
            assert_status(view_from_wire(message, list.ranks[list.count - 1], &travelled),
                          COVEY_CORRUPT);
        arena_clear(&memory);
    }
}

Test(view, names_what_is_wrong_with_a_shape_or_a_selection)
{
    static const struct {
        const char *shape, *selection;
        covey_status status;
        const char *part;
    } cases[] = {
        {"gpus", "", COVEY_INVALID, "expected =SIZE at column 5"},
        {"gpus=-1", "", COVEY_INVALID, "=SIZE"},
        {"gpus=0", "", COVEY_INVALID, "empty"},
        {"a=2 b=2", "", COVEY_INVALID, "a comma"},
        {"a=2,a=2", "", COVEY_INVALID, "two dimensions named \"a\""},
        {"a=99999999999999999999", "", COVEY_LIMIT, "1048576 ranks"},
        {"a=1,b=1,c=1,d=1,e=1,f=1,g=1,h=1,i=1", "", COVEY_LIMIT, "8 dimensions"},
        {"a_name_that_goes_on_for_far_too_long=1", "", COVEY_LIMIT, "31 characters"},
        {"hosts=2,gpus=8", "gpu=1", COVEY_NOT_FOUND, "it has hosts, gpus"},
        {"gpus=8", "gpus=8", COVEY_OUT_OF_BOUNDS, "only 8 ranks"},
        {"gpus=8", "gpus=0:9", COVEY_OUT_OF_BOUNDS, "only 8 ranks"},
        {"gpus=8", "gpus=4:4", COVEY_INVALID, "no rank"},
        {"gpus=8", "gpus=::0", COVEY_INVALID, "no rank"},
        {"gpus=8", "gpus=1,gpus=2", COVEY_INVALID, "twice"},
        {"gpus=8", "gpus=", COVEY_INVALID, "INDEX or START:STOP:STEP"},
    };
    view shape;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        covey_status status = view_make(NULL, cases[i].shape, &shape);
        assert_fails(status == COVEY_OK ? view_slice(&shape, cases[i].selection) : status,
                     cases[i].status, cases[i].part);
    }
    assert_ok(view_make(NULL, " hosts = 2 , gpus = 8 ,\r\n", &shape));
    assert_ok(view_slice(&shape, "gpus = 1 : : 3"));
    cr_assert(view_size(&shape) == 6 && view_resolve(&shape, 5) == 15);
    assert_fails(view_split(&shape, "gpus", "a=2,b=2"), COVEY_INVALID, "has 3 ranks");
}
