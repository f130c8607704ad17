#include "launcher/support/hostlist.h"

#include "tests/launcher/jobs.h"

/* As "user@name:port ...". It clears the list. */
static const char *spelled(host_list *list)
{
    const char *text = "";
    for (const listed_host *host = list->listed.items;
         host < list->listed.items + list->listed.count; host++)
        text =
            test_format("%s%s%s%s%s%s", text, *text ? " " : "", host->user, *host->user ? "@" : "",
                        host->name, host->port ? test_format("=%u", host->port) : "");
    host_list_clear(list);
    return text;
}

static const char *parsed(const char *text, bool colon_is_port)
{
    host_list list = {.colon_is_port = colon_is_port};
    assert_ok(host_list_add(&list, text));
    return spelled(&list);
}

static covey_status file_add(host_list *list, const char *bytes, size_t size)
{
    const char *path = test_format("%s/hosts", test_directory());
    test_write_file(path, bytes, size);
    return host_list_add_file(list, path);
}

#define assert_file_reads(literal, expected)                                                       \
    do {                                                                                           \
        host_list list = {0};                                                                      \
        assert_ok(file_add(&list, (literal), sizeof(literal) - 1));                                \
        const char *got = spelled(&list);                                                          \
        cr_assert_str_eq(got, (expected));                                                         \
    } while (0)

Test(hostlist, reads_lists_and_ranges)
{
    cr_assert_str_eq(parsed("a,b c,,A, b", false), "a b c");
    cr_assert_str_eq(parsed("n[08-10,3],x", false), "n08 n09 n10 n3 x");
    cr_assert_str_eq(parsed("r[1-2]n[1,2].lab", false), "r1n1.lab r1n2.lab r2n1.lab r2n2.lab");
    cr_assert_str_eq(parsed("me@n[1-2]:8", false), "me@n1 me@n2");
}

Test(hostlist, tells_ipv6_from_slots_and_ports)
{
    cr_assert_str_eq(parsed("fd00::1,[fd00::2],[fd00::3]:4,a:4", false),
                     "fd00::1 fd00::2 fd00::3 a");
    cr_assert_str_eq(parsed("fd00::1,[::1]:7,a:7,a:8,n[1-2]:9", true),
                     "fd00::1 ::1=7 a=7 a=8 n1=9 n2=9");
}

Test(hostlist, refuses_what_is_no_host)
{
    const char *bad[] = {"-oProxyCommand=x",
                         "a;b",
                         "$(x)",
                         "a:b",
                         "a:",
                         "n[2-1]",
                         "n[1",
                         "n[]",
                         "n[1-]",
                         "n[1,]",
                         "-u@a",
                         "@a",
                         "a@",
                         "4",
                         "a\033",
                         "[::1"};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        host_list list = {0};
        cr_assert_eq(host_list_add(&list, bad[i]), COVEY_INVALID, "%s", bad[i]);
        host_list_clear(&list);
    }
    host_list list = {.colon_is_port = true};
    assert_fails(host_list_add(&list, "a:70000"), COVEY_INVALID, "not a port");
    assert_fails(host_list_add(&list, test_format("%0300d", 0)), COVEY_INVALID, "over 255 bytes");
    assert_fails(host_list_add(&list, "n[0-999999999][0-999999999]"), COVEY_LIMIT, "16384");
    host_list_clear(&list);
}

Test(hostlist, does_little_work_for_a_short_list)
{
    host_list list = {0};
    const char *pattern = "n";
    for (int i = 0; i < 40; i++)
        pattern = test_format("%s[1,1]", pattern);
    assert_fails(host_list_add(&list, pattern), COVEY_LIMIT, "the same hosts too often");
    cr_assert_lt(list.mentions, 50000);
    host_list_clear(&list);

    /* As a batch system writes a host once for each of its slots. */
    for (int i = 0; i < 60000; i++)
        assert_ok(host_list_add(&list, "a"));
    cr_assert_str_eq(spelled(&list), "a");
}

Test(hostlist, reads_files_as_written_for_mpi)
{
    assert_file_reads("# rack 1\na slots=8 max_slots=8\n\n  b\tslots = 4 # new\nc:4\nd 8\n",
                      "a b c d");
    assert_file_reads("a\na\nb\nb", "a b");
    assert_file_reads("a:2:ifhn=a-ib\nme@b port=2222\nc user=you\nd, e\n", "a me@b=2222 you@c d e");
}

Test(hostlist, leaves_out_hosts_without_slots)
{
    assert_file_reads("a slots=0\nb:0\nc 0\nd slots=10 max_slots=0\ne:00:x=y\nf:08\nb\n", "d f b");
    cr_assert_str_eq(parsed("a:0,n[1-2]:0,b:1", false), "b");
    host_list list = {0};
    assert_fails(file_add(&list, "a slots=0", 9), COVEY_INVALID, "no hosts with slots");
    host_list_clear(&list);
}

Test(hostlist, reads_files_as_editors_save_them)
{
    assert_file_reads("\xef\xbb\xbf"
                      "a slots=2\r\nb \r\n\r\n",
                      "a b");
    assert_file_reads("a\rb\r", "a b");
    assert_file_reads("a\xc2\xa0slots=2 # caf\xe9\nb\n\x1a", "a b");
    assert_file_reads("\xff\xfe"
                      "a\0\r\0\n\0b\0",
                      "a b");
    assert_file_reads("\xfe\xff\0a\0\xa0\0#\xd8\x3d\xde\x80\0\n\x20\x0b\0b\n", "a b");
    assert_file_reads("\xfe\xff\0a\0\n\0b", "a b");
}

Test(hostlist, names_the_line_of_a_fault)
{
    host_list list = {0};
    const char two[] = "a\r\n\r\n192.0.2.1 b\r\n";
    assert_fails(file_add(&list, two, strlen(two)), COVEY_INVALID, "hosts:3: \"b\" follows");
    assert_fails(file_add(&list, "# none\n", 7), COVEY_INVALID, "lists no hosts");
    assert_fails(file_add(&list, "a\0b", 3), COVEY_INVALID, "not a text file");
    assert_fails(host_list_add_file(&list, "/dev/zero"), COVEY_LIMIT, "over 16MiB");
    host_list_clear(&list);
}
