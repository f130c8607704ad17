#include "tests/tensors/fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

TENSOR_SUITE(damaged);

#define ENTRY(name, dtype, shape, begin, end)                                                      \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":[" #begin "," #end \
    "]}"

static void write_model(const char *path, const char *header, size_t data_bytes)
{
    uint64_t length = strlen(header);
    char *file = calloc(1, sizeof length + length + data_bytes + 1);
    assert_true(file);
    memcpy(file, &length, sizeof length);
    (void)stpcpy(file + sizeof length, header);
    test_write_file(path, file, sizeof length + length + data_bytes);
    free(file);
}

static void refuse(const char *path, const char *fault)
{
    covey_tensors *tensors;
    cr_assert_neq(covey_tensors_load(transport, path, NULL, &tensors), COVEY_OK, "%s", fault);
    assert_contains(covey_error(), path);
    assert_contains(covey_error(), fault);
}

Test(damaged, headers_name_the_file_and_the_fault)
{
    static const struct {
        const char *header;
        size_t data_bytes;
        const char *fault;
    } cases[] = {
        {"", 0, "needs an object"},
        {"[]", 0, "needs an object"},
        {"{} x", 0, "needs to end"},
        {"{\"a\"}", 0, "needs a colon"},
        {"{" ENTRY("a", "U8", "[1]", 0, 1) ",}", 1, "needs a name"},
        {"{" ENTRY("a", "U8", "[1]", 0, 1), 1, "closing brace"},
        {"{" ENTRY("\xff", "U8", "[1]", 0, 1) "}", 1, "malformed"},
        {"{" ENTRY("\\u0000", "U8", "[1]", 0, 1) "}", 1, "U+0000"},
        {"{\"a\":7}", 0, "\"a\": it has no dtype"},
        {"{" ENTRY("\\u001b[2J", "F99", "[1]", 0, 1) "}", 1, "\"\\x1b[2J\": its dtype \"F99\""},
        {"{" ENTRY("a", "U8", "[-1]", 0, 1) "}", 1, "not a list of lengths"},
        {"{" ENTRY("a", "U8", "[1.0]", 0, 1) "}", 1, "not a list of lengths"},
        {"{" ENTRY("a", "U8", "1", 0, 1) "}", 1, "not a list of lengths"},
        {"{" ENTRY("a", "U8", "[1,1,1,1,1,1,1,1,1]", 0, 1) "}", 1, "the limit is 8"},
        {"{" ENTRY("a", "F32", "[4294967296,4294967296]", 0, 0) "}", 0, "overflows"},
        {"{" ENTRY("a", "U8", "[1]", 0, 18446744073709551617) "}", 1, "too big"},
        {"{" ENTRY("a", "F4", "[3]", 0, 2) "}", 2, "whole bytes"},
        {"{" ENTRY("a", "U8", "[1]", 1, 0) "}", 1, "not a start and an end"},
        {"{" ENTRY("a", "F32", "[2,3]", 0, 20) "}", 20, "F32 [2, 3] takes 24 bytes"},
        {"{" ENTRY("a", "U8", "[4]", 0, 4) "," ENTRY("b", "U8", "[4]", 2, 6) "}", 6,
         "\"a\" and \"b\" overlap"},
        {"{" ENTRY("a", "U8", "[4]", 0, 4) "," ENTRY("b", "U8", "[4]", 6, 10) "}", 10,
         "hole of 2 bytes before tensor \"b\""},
        {"{" ENTRY("a", "U8", "[4]", 0, 4) "," ENTRY("\\u0061", "U8", "[4]", 4, 8) "}", 8,
         "two tensors have the name \"a\""},
        {"{" ENTRY("a", "U8", "[4]", 0, 4) "}", 9, "the last 5 bytes"},
        {"{" ENTRY("a", "U8", "[1099511627776]", 0, 1099511627776) "}", 3, "truncated"},
        {"{\"__metadata__\":{\"k\":1}}", 0, "\"k\" is not a string"},
        {"{\"__metadata__\":{\"k\":\"\",\"k\":\"\"}}", 0, "\"k\" is there twice"},
    };
    const char *path = test_format("%s/model.safetensors", test_directory());
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_model(path, cases[i].header, cases[i].data_bytes);
        refuse(path, cases[i].fault);
    }
}

Test(damaged, files_that_are_no_checkpoint_are_named)
{
    const char *directory = test_directory(), *path = test_format("%s/model", directory);
    refuse(path, "No such file");
    refuse(directory, "has no model.safetensors");
    test_write_file(path, &(uint64_t){UINT64_MAX}, 8);
    refuse(path, "past the limit");
    test_write_file(path, "version https://", 16);
    refuse(path, "git lfs pull");
    assert_true(unlink(path) == 0 && mkfifo(path, 0600) == 0);
    refuse(path, "not a regular file");
}

static const char sound[] = "{\"__metadata__\":{\"k\":\"v\"}," ENTRY(
    "a", "F16", "[2,3]", 0, 12) ", " ENTRY("b", "U8", "[]", 12, 13) "}  ";

Test(damaged, a_file_cut_anywhere_is_truncated)
{
    const char *path = test_format("%s/model", test_directory());
    write_model(path, sound, 13);
    for (off_t size = 8 + sizeof sound - 1 + 13; size-- > 0;) {
        assert_true(truncate(path, size) == 0);
        refuse(path, "truncated");
    }
}

Test(damaged, any_changed_byte_is_refused_or_harmless)
{
    const char *path = test_format("%s/model", test_directory());
    test_random random = random_start();
    for (int round = 0; round < 2000; round++) {
        static const char likely[] = "0123456789-e.,:[]{}\"\\ \xc3";
        char header[sizeof sound];
        memcpy(header, sound, sizeof sound);
        header[random_below(&random, sizeof sound - 1)] =
            likely[random_below(&random, sizeof likely - 1)];
        write_model(path, header, 13);
        covey_tensors *tensors = NULL;
        if (covey_tensors_load(transport, path, NULL, &tensors) == COVEY_OK)
            cr_assert_eq(covey_tensors_bytes(tensors), 13);
        else
            assert_contains(covey_error(), path);
        covey_tensors_release(tensors);
    }
}

/* A selection runs between the reads of the header and of the values. */
static covey_status cut_short(void *path, size_t index, covey_block *block)
{
    (void)index, (void)block;
    assert_true(truncate(path, 8 + sizeof sound) == 0);
    return COVEY_OK;
}

static covey_status replace(void *path, size_t index, covey_block *block)
{
    (void)block;
    const char *other = test_format("%s.new", (char *)path);
    if (!index) {
        write_model(other, sound, 13);
        assert_true(rename(other, path) == 0);
    }
    return COVEY_OK;
}

static covey_status load_with(const char *path, covey_select_fn *select)
{
    covey_tensors *tensors;
    write_model(path, sound, 13);
    return covey_tensors_load(
        transport, path,
        COVEY_OPTIONS(covey_load_options, .select = select, .select_arg = (void *)path), &tensors);
}

Test(damaged, a_file_that_changes_during_a_load_gives_an_error)
{
    const char *path = test_format("%s/model", test_directory());
    assert_fails(load_with(path, cut_short), COVEY_CORRUPT, "truncated while it was being read");
    assert_fails(load_with(path, replace), COVEY_IO, "changed while it was being read");
}

/* Lets the process grow by `bytes`, and gives the old limit. A sanitizer would abort at the cap. */
static struct rlimit cap_memory(size_t bytes)
{
    struct rlimit usual;
    assert_true(getrlimit(RLIMIT_AS, &usual) == 0);
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    (void)bytes;
#else
    bytes += strtoul(test_read_file("/proc/self/statm", NULL), NULL, 10) * (size_t)getpagesize();
    assert_true(setrlimit(RLIMIT_AS, &(struct rlimit){bytes, usual.rlim_max}) == 0);
#endif
    return usual;
}

/* Parsed whole, most of these would take a hundred times their size. */
Test(damaged, huge_values_are_refused_in_little_memory)
{
    enum {
        BYTES = 3 << 20
    };
    static const struct {
        const char *name, *start, *repeated, *end, *fault;
    } cases[] = {
        {"model", "{\"a\":[", "[[[", "", "nested too deeply"},
        {"model", "{\"a\":[", "{},", "", "longer than"},
        {"model", "{\"a\":", "111", "}", "malformed"},
        {"model", "{\"", "a\\n", "\":7}", ""}, /* for lack of memory, or else of a dtype */
        {"model", "{\"__metadata__\":{\"k\":", "[[[", "", "not a string"},
        {"index.json", "{\"metadata\":", "[[[", "", "ends inside a value"},
        {"index.json", "{\"metadata\":[", "{},", "", "ends inside a value"},
        {"index.json", "{\"weight_map\":{\"a\":", "[[[", "", "not a string"},
    };
    const char *directory = test_directory();
    char *text = malloc(BYTES + 64);
    assert_true(text);
    struct rlimit usual = cap_memory(BYTES * 5 / 2);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *path = test_format("%s/%s", directory, cases[i].name);
        char *end = stpcpy(text, cases[i].start);
        for (; end < text + BYTES; end += 3)
            memcpy(end, cases[i].repeated, 3);
        end = stpcpy(end, cases[i].end);
        if (strchr(cases[i].name, '.'))
            test_write_file(path, text, (size_t)(end - text));
        else
            write_model(path, text, 0);
        refuse(path, cases[i].fault);
    }
    assert_true(setrlimit(RLIMIT_AS, &usual) == 0);
    free(text);
}

Test(damaged, an_index_cannot_multiply_a_header_through_links)
{
    enum {
        BYTES = 4 << 20,
        LINKS = 32
    };
    const char *directory = test_directory(), *path = test_format("%s/index.json", directory);
    char *header = calloc(1, BYTES + 1);
    assert_true(header);
    (void)stpcpy((char *)memset(header, ' ', BYTES) + BYTES - 2, "{}");
    write_model(test_format("%s/part", directory), header, 0);
    free(header);
    const char *index = "{\"weight_map\":{";
    for (int i = 0; i < LINKS; i++) {
        assert_true(symlink("part", test_format("%s/%d", directory, i)) == 0);
        index = test_format("%s\"%d\":\"%d\"%s", index, i, i, i + 1 < LINKS ? "," : "}}");
    }
    test_write_file(path, index, strlen(index));
    refuse(path, "100000000 bytes in all");
}

Test(damaged, indexes_name_the_fault)
{
    static const char *const cases[][2] = {
        {"{}", "no weight_map"},
        {"{\"weight_map\":[]}", "weight_map: the JSON needs an object"},
        {"{\"weight_map\":{\"a\":\"../part\"}}", "outside the checkpoint's directory"},
        {"{\"weight_map\":{\"a\":\"/part\"}}", "outside the checkpoint's directory"},
        {"{\"weight_map\":{\"a\":\"gone\"}}", "gone: cannot open"},
        {"{\"weight_map\":{\"a\":\"part\",\"c\":\"part\"}}", "\"c\" is not in part"},
        {"{\"weight_map\":{\"a\":\"part\",\"a\":\"part\"}}", "\"a\" is there twice"},
    };
    const char *directory = test_directory(), *path = test_format("%s/index.json", directory);
    write_model(test_format("%s/part", directory), sound, 13);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        test_write_file(path, cases[i][0], strlen(cases[i][0]));
        refuse(path, cases[i][1]);
    }
}

/* With ' for the record's quotes. */
Test(damaged, shard_records_name_the_fault)
{
#define PLACE(rest) "'w':{'digest':'00000000000000000000000000000000'," rest "}"
#define BLOCKS_ARE(places) "{'version':1,'blocks':{" places "}}"
    static const char *const cases[][2] = {
        {"", "needs an object"},
        {"{'blocks':{}}", "does not start with its version"},
        {"{'version':2,'blocks':7}", "of version 2, and Covey"},
        {"{'version':1}", "no place for \"w\""},
        {"{'version':1,'step':'-1'}", "\"step\" is unknown or malformed"},
        {BLOCKS_ARE("'v':{}"), "no such tensor"},
        {BLOCKS_ARE(PLACE("'whole':[4]")), "malformed"},
        {BLOCKS_ARE(PLACE("'whole':[4,1],'start':[0,0]")), "malformed"},
        {BLOCKS_ARE(PLACE("'whole':[4],'start':[3]")), "do not fit"},
        {BLOCKS_ARE(PLACE("'whole':[4],'start':[0]") ",'w':{}"), "twice"},
    };
    const char *path = test_format("%s/rank.safetensors", test_directory());
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *header = "{\"__metadata__\":{\"covey.shard\":\"";
        for (const char *next = cases[i][0]; *next; next++)
            header =
                test_format("%s%.*s", header, 1 + (*next == '\''), *next == '\'' ? "\\\"" : next);
        write_model(path, test_format("%s\"}," ENTRY("w", "U8", "[2]", 0, 2) "}", header), 2);
        refuse(path, cases[i][1]);
    }
}
