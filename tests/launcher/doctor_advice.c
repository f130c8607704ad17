/* The conclusions and the rounds of `covey doctor`, on matrices that no test host has. */
#include "launcher/commands/doctor_advice.h"
#include "tests/launcher/jobs.h"

#define HOSTS (MOST_MATRIX_HOSTS + 8)

static char *port_names[] = {"a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"};
static Wire__Findings hosts[HOSTS];
static const Wire__Findings *host_list[HOSTS];
static matrix_set set;
static advice_settings settings = {"all", "auto"};

static void set_clear(void)
{
    matrix_set_clear(&set);
}

TestSuite(doctor_advice, .fini = set_clear);

static void hosts_make(matrix_kind kind, size_t count, size_t ends)
{
    for (size_t i = 0; i < count; i++) {
        hosts[i] = (Wire__Findings){.host = (char *)test_format("node%zu", i),
                                    .has_rdma = true,
                                    .n_ports = ends,
                                    .ports = port_names,
                                    .gpus = (uint32_t)ends};
        host_list[i] = &hosts[i];
    }
    set = (matrix_set){.kind = kind, .hosts = host_list, .host_count = count};
}

/* A digit is so many GB/s, and `*` is staged. Blanks end the rows. */
static void matrix_draw(size_t from, size_t to, const char *picture)
{
    static const char signs[] = {[PAIR_UNTRIED] = '?',
                                 [PAIR_WORKS] = '*',
                                 [PAIR_UNREACHABLE] = '-',
                                 [PAIR_SMALL_ONLY] = 's',
                                 [PAIR_WRONG_BYTES] = 'w',
                                 [PAIR_ERROR] = 'e',
                                 '\0'};
    assert_ok(matrix_add(&set, from, to));
    pair_result *pair = set.matrices.items[set.matrices.count - 1].pairs;
    for (; *picture; picture++) {
        const char *sign = strchr(signs, *picture);
        if (sign)
            *pair++ = (pair_result){(pair_outcome)(sign - signs), .staged = *sign == '*',
                                    .detail = strdup("why")};
        else if (*picture != ' ')
            *pair++ = (pair_result){PAIR_WORKS, .rate = (*picture - '0') * 1e9};
    }
}

static void collect(void *arg, const conclusion *drawn)
{
    static const char *const words[] = {"ok", "warning", "fault"};
    const char **all = arg;
    if (drawn->setting)
        assert_contains(drawn->text, drawn->setting);
    *all = test_format("%s%s [%s] %s: %s\n", *all, words[drawn->verdict],
                       drawn->setting ? drawn->setting : "", drawn->subject, drawn->text);
}

/* There must be `count` of them. */
static const char *conclusions(size_t count)
{
    const char *all = "";
    advise(&set, &settings, collect, &all);
    cr_assert_eq(count_of(all, "\n"), count, "%s", all);
    return all;
}

Test(doctor_advice, a_whole_fabric_needs_only_all_pairs)
{
    hosts_make(MATRIX_OF_NICS, 2, 2);
    matrix_draw(0, 1, "99 98");
    assert_contains(conclusions(1), "ok [] NIC pairs: all 4 work");
    settings.pairs = "rails";
    assert_contains(conclusions(1), "ok [COVEY_VERBS_PAIRS=all] ");
}

Test(doctor_advice, rails_that_cannot_cross_are_no_fault)
{
    hosts_make(MATRIX_OF_NICS, 2, 3);
    matrix_draw(0, 1, "9-- -9- --9");
    assert_contains(conclusions(1), "ok [COVEY_VERBS_PAIRS=rails] ");
    settings.pairs = "rails";
    assert_contains(conclusions(1), "ok [] NIC pairs: each port reaches only its counterpart");
}

Test(doctor_advice, does_not_advise_rails_if_one_host_is_cabled_crosswise)
{
    hosts_make(MATRIX_OF_NICS, 3, 2);
    matrix_draw(0, 1, "9- -9");
    matrix_draw(1, 2, "-9 9-");
    assert_contains(conclusions(1), "ok [COVEY_VERBS_PAIRS=all] NIC pairs: 4 of 8 are unreachable");
}

Test(doctor_advice, names_the_largest_of_separate_fabrics)
{
    hosts_make(MATRIX_OF_NICS, 2, 4);
    matrix_draw(0, 1, "9--- -999 -999 -999");
    assert_contains(conclusions(1), "ok [COVEY_VERBS_DEVICES=b,c,d] NIC pairs: 6 of 16");
}

Test(doctor_advice, blames_a_dead_port_and_not_its_counterparts)
{
    hosts_make(MATRIX_OF_NICS, 3, 3);
    matrix_draw(0, 1, "9-- --- --9");
    matrix_draw(1, 2, "9-- --- --9");
    matrix_draw(2, 0, "9-- -9- --9");
    assert_contains(conclusions(2), "warning [COVEY_VERBS_DEVICES=^b] node1: ");
    assert_contains(conclusions(2), "ok [COVEY_VERBS_PAIRS=rails] ");
    hosts[1].filters_ports = true;
    assert_contains(conclusions(2), "warning [COVEY_VERBS_DEVICES=a,c] node1: ");
}

Test(doctor_advice, leaves_out_a_slow_port_together_with_a_dead_one)
{
    hosts_make(MATRIX_OF_NICS, 2, 4);
    matrix_draw(0, 1, "2222 ---- 9999 5555");
    const char *all = conclusions(3);
    assert_contains(all,
                    "[COVEY_VERBS_DEVICES=^a,b] node0: at most 2.0 GB/s through a, against 5.0");
    assert_contains(all, "ok [] NIC pairs: the other 12 work");
}

Test(doctor_advice, blames_no_port_if_nothing_arrives)
{
    hosts_make(MATRIX_OF_NICS, 2, 2);
    matrix_draw(0, 1, "-- --");
    assert_contains(conclusions(1), "warning [] node0 to node1, NIC pairs: nothing arrives on 4");
    assert_contains(conclusions(1), "COVEY_VERBS_GID_INDEX; on RoCE, let UDP port 4791");
}

Test(doctor_advice, wrong_bytes_lost_bytes_and_errors_are_faults)
{
    hosts_make(MATRIX_OF_NICS, 2, 2);
    matrix_draw(0, 1, "9w se");
    const char *all = conclusions(3);
    cr_assert_eq(count_of(all, "fault ["), 3, "%s", all);
    assert_contains(all, "wrong bytes on 1 of 4, such as a to b: why");
    assert_contains(all, "large transfers fail on 1 of 4, such as b to a: why");
    assert_contains(all, "the trial failed on 1 of 4, such as b to b: why");
}

Test(doctor_advice, says_what_it_has_not_tried_and_concludes_nothing_from_that)
{
    hosts_make(MATRIX_OF_NICS, HOSTS, 2);
    matrix_draw(0, 1, "9? ?-");
    assert_contains(conclusions(2), "warning [] NIC pairs: time ran out with 2 untried");
    assert_contains(conclusions(2), "the first 32 of 40 hosts");
}

Test(doctor_advice, gives_staged_gpus_the_remedy_that_fits)
{
    hosts_make(MATRIX_OF_GPUS, 2, 2);
    matrix_draw(0, 0, "99 99");
    assert_contains(conclusions(1), "ok [] GPU pairs: all 4 work, and are direct");
    matrix_draw(0, 1, "99 *9");
    assert_contains(conclusions(1), "host memory on 1 of 4, such as GPU 1 to GPU 0: why");
    assert_contains(conclusions(1), "modprobe nvidia-peermem");
    settings.gpu_path = "staged";
    assert_contains(conclusions(1), "warning [COVEY_VERBS_GPU_PATH=auto] node0 to node1");
    hosts[1].has_rdma = false;
    assert_contains(conclusions(1), "give both hosts an active");
    matrix_draw(1, 1, "9* -9");
    assert_contains(conclusions(3), "nvidia-smi topo");
    assert_contains(conclusions(3), "fault [] node1 to itself, GPU pairs: nothing arrives");
}

/* Runs the rounds of a ring of hosts, and returns how many there were. */
static size_t rounds_check(matrix_kind kind, size_t host_count, size_t ends)
{
    hosts_make(kind, host_count, ends);
    for (size_t host = 0; host < host_count; host++)
        assert_ok(matrix_add(&set, host, (host + 1) % host_count));
    pair_round round = {0};
    size_t rounds = 0, trials = 0;
    for (;; rounds++) {
        assert_ok(matrix_next_round(&set, &round));
        if (!round.count)
            break;
        const pair_place *users[HOSTS][12] = {0};
        for (const pair_place *at = round.items; at < round.items + round.count; at++, trials++) {
            bool nics = kind == MATRIX_OF_NICS;
            const pair_place **source = &users[at->matrix->from][nics ? at->row : 0];
            const pair_place **target = &users[at->matrix->to][nics ? at->column : 0];
            assert_true(!*source && !*target);
            *source = *target = at;
            matrix_at(at->matrix, at->row, at->column)->outcome = PAIR_WORKS;
        }
    }
    cr_assert_eq(trials, host_count * ends * ends);
    free(round.items);
    matrix_set_clear(&set);
    return rounds;
}

Test(doctor_advice, rounds_try_each_pair_once_share_nothing_and_do_not_grow_with_the_hosts)
{
    cr_assert_leq(rounds_check(MATRIX_OF_NICS, 1, 12), 36);
    cr_assert_eq(rounds_check(MATRIX_OF_NICS, 2, 12), 24);
    cr_assert_eq(rounds_check(MATRIX_OF_NICS, MOST_MATRIX_HOSTS, 12), 24);
    cr_assert_eq(rounds_check(MATRIX_OF_NICS, MOST_MATRIX_HOSTS - 1, 12), 36);
    cr_assert_eq(rounds_check(MATRIX_OF_GPUS, MOST_MATRIX_HOSTS, 8), 128);
}
