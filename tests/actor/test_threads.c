/* What the program's code finds on Covey's threads: its own signal mask, and a full stack. */
#include "tests/actor/rig.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/resource.h>

typedef struct {
    sigset_t mask;
    size_t stack_bytes;
    sem_t taken;
} thread_facts;

static thread_facts facts;

static void facts_take(void *unused)
{
    (void)unused;
    pthread_attr_t attributes;
    pthread_sigmask(SIG_SETMASK, NULL, &facts.mask);
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstacksize(&attributes, &facts.stack_bytes);
    pthread_attr_destroy(&attributes);
    sem_post(&facts.taken);
}

static covey_status on_number(covey_ctx *ctx, char *self, const Number *number)
{
    (void)ctx, (void)self, (void)number;
    facts_take(NULL);
    return COVEY_OK;
}

COVEY_ACTOR(on_pool, char, COVEY_ON(Number, number, on_number));
COVEY_ACTOR(on_own_thread, char, COVEY_ON(Number, number, on_number), COVEY_DEDICATED);

static void facts_of_handler(const covey_actor_type *type)
{
    covey_ref actor;
    assert_ok(covey_spawn(root, type, NULL, &actor));
    assert_ok(covey_send(root, actor, NUMBER(0)));
    sem_wait(&facts.taken);
}

static void block_only(int signal)
{
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, signal);
    pthread_sigmask(SIG_SETMASK, &one, NULL);
}

static void assert_blocks_only(int signal)
{
    for (int each = 1; each <= SIGSYS; each++)
        cr_assert_eq(sigismember(&facts.mask, each), each == signal, "signal %d", each);
}

Test(threads, handlers_and_callbacks_have_the_mask_of_whoever_made_their_runtime_or_transport)
{
    covey_transport *transport;
    covey_buffer *buffer;
    sem_init(&facts.taken, 0, 0);
    block_only(SIGUSR1);
    rig_start();
    assert_ok(covey_transport_create(NULL, &transport));
    block_only(SIGTERM); /* not that of whoever happens to start the thread */
    facts_of_handler(&on_pool);
    assert_blocks_only(SIGUSR1);
    facts_of_handler(&on_own_thread);
    assert_blocks_only(SIGUSR1);
    assert_ok(covey_buffer_alloc(
        transport, 64, COVEY_OPTIONS(covey_buffer_options, .release = facts_take), &buffer));
    assert_ok(covey_finish(covey_buffer_drop(buffer, PATIENCE)));
    sem_wait(&facts.taken);
    assert_blocks_only(SIGUSR1);
    covey_transport_destroy(transport);
    rig_finish();
}

static void stack_check(test_child *parent, void *least_mib)
{
    (void)parent;
    sem_init(&facts.taken, 0, 0);
    assert_ok(covey_runtime_create(NULL, &runtime));
    root = covey_runtime_root(runtime);
    facts_of_handler(&on_pool);
    assert_true(facts.stack_bytes >> 20 >= *(size_t *)least_mib);
    facts_of_handler(&on_own_thread);
    assert_true(facts.stack_bytes >> 20 >= *(size_t *)least_mib);
    covey_runtime_destroy(runtime);
}

Test(threads, handlers_have_8_mib_of_stack_or_a_larger_finite_limit)
{
    struct rlimit stack;
    assert_true(getrlimit(RLIMIT_STACK, &stack) == 0);
    const struct {
        rlim_t limit;
        size_t least_mib;
    } cases[] = {{1 << 20, 8}, {RLIM_INFINITY, 8}, {24 << 20, 24}};
    for (size_t i = 0; i < 3 && cases[i].limit <= stack.rlim_max; i++) {
        assert_true(setrlimit(RLIMIT_STACK, &(struct rlimit){cases[i].limit, stack.rlim_max}) == 0);
        test_child child = child_start(stack_check, &cases[i].least_mib, sizeof(size_t));
        child_finish(&child);
    }
}
