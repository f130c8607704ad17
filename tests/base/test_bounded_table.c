#include "base/bounded_table.h"

#include <criterion/criterion.h>

typedef struct {
    bounded_entry entry;
    int releases;
} record;

static bounded_table table;
static record records[4];

static void table_fill(void)
{
    bounded_init(&table, 2);
    for (uint64_t i = 0; i < 4; i++)
        cr_assert_eq(bounded_put(&table, i, &records[i].entry), COVEY_OK);
}

static void record_release(void *entry)
{
    ((record *)entry)->releases++;
}

static void table_clear(void)
{
    bounded_clear(&table, record_release);
}

TestSuite(bounded_table, .init = table_fill, .fini = table_clear);

Test(bounded_table, forgets_the_first_to_retire_and_keeps_the_live)
{
    cr_assert_null(bounded_retire(&table, &records[2].entry));
    cr_assert_null(bounded_retire(&table, &records[1].entry));
    cr_assert_eq(bounded_retire(&table, &records[3].entry), &records[2]);
    cr_assert_null(bounded_get(&table, 2));
    cr_assert_eq(bounded_get(&table, 0), &records[0]);
    cr_assert_eq(bounded_oldest(&table), &records[1]);
}

Test(bounded_table, counts_an_entry_once_and_not_after_it_is_revived)
{
    cr_assert_null(bounded_retire(&table, &records[0].entry));
    cr_assert_null(bounded_retire(&table, &records[1].entry));
    cr_assert_null(bounded_retire(&table, &records[0].entry));
    cr_assert_eq(bounded_oldest(&table), &records[1]);
    bounded_revive(&table, &records[1].entry);
    cr_assert_null(bounded_retire(&table, &records[2].entry));
    cr_assert_eq(bounded_retire(&table, &records[3].entry), &records[0]);
}

Test(bounded_table, keeps_the_successor_of_an_entry_that_it_removes)
{
    static record successor;
    cr_assert_eq(bounded_put(&table, 0, &successor.entry), COVEY_OK);
    bounded_remove(&table, &records[0].entry);
    cr_assert_eq(bounded_get(&table, 0), &successor);
}

Test(bounded_table, releases_each_entry_once)
{
    cr_assert_null(bounded_retire(&table, &records[1].entry));
    table_clear();
    for (size_t i = 0; i < 4; i++)
        cr_assert_eq(records[i].releases, 1);
    cr_assert_null(bounded_oldest(&table));
}
