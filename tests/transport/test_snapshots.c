#include "tests/support/support.h"

#include <covey/snapshot.h>

#include <stdlib.h>
#include <string.h>

#define LARGE ((size_t)5 << 20)

typedef struct {
    covey_transport *transport;
    covey_snapshot_pool *pool;
} snapshot_end;

static snapshot_end owner, reader;

static snapshot_end end_open(const char *backend)
{
    static const uint8_t secret[COVEY_SECRET_BYTES] = "what the ends of one test share";
    snapshot_end end;
    assert_ok(covey_transport_create(
        COVEY_OPTIONS(covey_transport_options, .secret = secret, .backend = backend),
        &end.transport));
    assert_ok(covey_snapshot_pool_create(end.transport, &end.pool));
    return end;
}

static void end_close(snapshot_end *end)
{
    covey_snapshot_pool_destroy(end->pool);
    covey_transport_destroy(end->transport);
    *end = (snapshot_end){0};
}

static void open_both(void)
{
    owner = end_open(NULL);
    reader = end_open(NULL);
}

static void close_both(void)
{
    end_close(&reader);
    end_close(&owner);
}

TestSuite(snapshot, .init = open_both, .fini = close_both, .timeout = 120);

static covey_future *take(void *data, size_t bytes, size_t readers, covey_ticket *ticket)
{
    covey_future *held =
        covey_snapshot_take(owner.pool, &(covey_extent){data, bytes}, 1,
                            COVEY_OPTIONS(covey_snapshot_options, .readers = readers), ticket);
    assert_status(covey_wait_for(held, 0), COVEY_PENDING);
    return held;
}

static covey_status fetch(const covey_ticket *ticket, void *data, size_t bytes)
{
    return covey_finish(
        covey_snapshot_fetch(reader.transport, ticket, &(covey_extent){data, bytes}, 1, NULL));
}

static uint64_t allocated(void)
{
    uint64_t held, all;
    covey_snapshot_pool_usage(owner.pool, &held, &all);
    return all;
}

Test(snapshot, holds_the_bytes_as_they_were_on_every_backend)
{
    static char given[LARGE], kept[LARGE], got[LARGE];
    test_random random = random_start();
    random_fill(&random, given, LARGE);
    memcpy(kept, given, LARGE);
    covey_extent from[] = {{given, 3}, {NULL, 0}, {given + 3, LARGE - 4}, {given + LARGE - 1, 1}};
    covey_extent to[] = {{got, 3}, {NULL, 0}, {got + 3, LARGE - 4}, {got + LARGE - 1, 1}};
    covey_ticket ticket;
    COVEY_AUTO covey_future *held = covey_snapshot_take(owner.pool, from, 4, NULL, &ticket);
    memset(given, 0, LARGE);
    for (const char *const *backend = ARGS("shm", "tcp"); *backend; backend++) {
        memset(got, 0, LARGE);
        snapshot_end other = end_open(*backend);
        COVEY_AUTO covey_future *done = covey_snapshot_fetch(other.transport, &ticket, to, 4, NULL);
        assert_ok(covey_wait(done));
        cr_assert_str_eq(covey_transfer_backend(covey_snapshot_transfer(done), 0), *backend);
        assert_true(memcmp(got, kept, LARGE) == 0);
        end_close(&other);
    }
    assert_status(covey_wait_for(held, 0), COVEY_PENDING);
}

Test(snapshot, ends_with_the_last_readers_release)
{
    char text[] = "two readers", got[sizeof text];
    covey_ticket ticket;
    covey_future *held = take(text, sizeof text, 2, &ticket);
    assert_ok(covey_finish(covey_snapshot_release(reader.pool, &ticket)));
    assert_ok(fetch(&ticket, got, sizeof got));
    cr_assert_str_eq(got, text);
    assert_ok(covey_finish(covey_snapshot_release(owner.pool, &ticket)));
    assert_ok(covey_finish(held));
    assert_fails(fetch(&ticket, got, sizeof got), COVEY_STALE, "no longer holds");
}

Test(snapshot, a_late_reader_neither_gets_nor_releases_the_next_one_in_its_cell)
{
    char first[] = "first", later[] = "later", got[sizeof first];
    covey_ticket old, fresh;
    covey_future *held = take(first, sizeof first, 1, &old);
    covey_future_cancel(held);
    assert_status(covey_finish(held), COVEY_CANCELLED);
    held = take(later, sizeof later, 1, &fresh);
    assert_true(fresh.memory.id == old.memory.id && fresh.offset == old.offset);
    assert_status(fetch(&old, got, sizeof got), COVEY_STALE);
    assert_ok(covey_finish(covey_snapshot_release(reader.pool, &old)));

    /* Releases are handled in order, so once this one has ended, the stale one has been too. */
    covey_future *marker = take(first, sizeof first, 1, &old);
    assert_ok(covey_finish(covey_snapshot_release(reader.pool, &old)));
    assert_ok(covey_finish(marker));
    assert_ok(fetch(&fresh, got, sizeof got));
    cr_assert_str_eq(got, later);
    end_close(&owner);
    assert_fails(covey_finish(held), COVEY_CANCELLED, "destroyed");
}

Test(snapshot, idle_memory_is_capped_and_then_freed)
{
    static char data[LARGE];
    end_close(&owner);
    setenv("COVEY_SNAPSHOT_BYTES", "5MiB", 1);
    owner = end_open(NULL);
    covey_future *held[4];
    covey_ticket ticket;
    for (int i = 0; i < 4; i++)
        held[i] = take(data, LARGE, 0, &ticket);
    assert_true(allocated() == 4 * LARGE);
    for (int i = 0; i < 4; i++) {
        covey_future_cancel(held[i]);
        covey_future_release(held[i]);
    }
    assert_true(allocated() <= 2 * LARGE);
    assert_eventually(allocated() == 0 && count_mappings("covey-buffer") == 2); /* the stamps */
}

Test(snapshot, many_small_ones_share_a_buffer)
{
    covey_ticket tickets[200];
    size_t before = count_descriptors();
    for (size_t i = 0; i < 200; i++)
        covey_future_release(take(&i, sizeof i, 0, &tickets[i]));
    assert_true(count_descriptors() <= before + 4);
    for (size_t i = 0, got; i < 200; i++) {
        assert_ok(fetch(&tickets[i], &got, sizeof got));
        assert_true(got == i);
    }
}

Test(snapshot, a_dead_owner_or_bad_input_is_an_error)
{
    char data[8] = "";
    covey_ticket ticket = {0};
    assert_fails(fetch(&ticket, data, 8), COVEY_INVALID, "not one that");
    assert_fails(covey_finish(covey_snapshot_take(owner.pool, NULL, 0, NULL, &ticket)),
                 COVEY_INVALID, "at least one byte");
    covey_future_release(take(data, 8, 1, &ticket));
    assert_fails(fetch(&ticket, data, 4), COVEY_INVALID, "the sizes that it was taken from");
    assert_fails(fetch(&ticket, NULL, 8), COVEY_INVALID, "no address");
    end_close(&owner);
    assert_fails(fetch(&ticket, data, 8), COVEY_PEER_LOST, "cannot fetch the snapshot");
}
