#include "tests/tensors/fixture.h"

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
    refuse(directory, "neither model.safetensors.index.json nor model.safetensors");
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

static long peak_kib(void)
{
    struct rusage usage;
    assert_true(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_maxrss;
}

/* Parsed whole, each of these would take a hundred times its size. */
Test(damaged, huge_values_take_little_memory)
{
    enum {
        BYTES = 12 << 20
    };
    static const char *const cases[][2] = {{"[[[", "nested too deeply"}, {"{},", "longer than"}};
    const char *path = test_format("%s/model", test_directory());
    char *header = calloc(1, BYTES + 16);
    assert_true(header);
    long before = peak_kib();
    for (size_t i = 0; i < 2; i++) {
        for (char *end = stpcpy(header, "{\"a\":["); end < header + BYTES; end += 3)
            memcpy(end, cases[i][0], 3);
        write_model(path, header, 0);
        refuse(path, cases[i][1]);
    }
    cr_assert_lt(peak_kib() - before, 25 * BYTES / 1024); /* sanitizers take most of this */
    free(header);
}

Test(damaged, indexes_name_the_fault)
{
    static const char *const cases[][2] = {
        {"{}", "no weight_map"},
        {"{\"weight_map\":[]}", "weight_map: the JSON needs an object"},
        {"{\"weight_map\":{\"a\":\"../part\"}}", "beside the index"},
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
