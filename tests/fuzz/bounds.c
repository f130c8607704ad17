/* Deep nesting, huge lengths and amplifying messages are refused, and cost little memory. */
#include "tests/fuzz/target.h"
#include "tests/support/support.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* All that is asked for while an input runs, a new runtime or transport included, freed or not. */
#define CAP_BYTES ((size_t)12 << 20)

static _Atomic size_t asked;
static _Atomic bool capped;

static bool allowed(size_t count, size_t size)
{
    return !capped || atomic_fetch_add(&asked, count * size) + count * size <= CAP_BYTES;
}

__typeof__(malloc) __real_malloc, __wrap_malloc;
__typeof__(calloc) __real_calloc, __wrap_calloc;
__typeof__(realloc) __real_realloc, __wrap_realloc;
__typeof__(reallocarray) __real_reallocarray, __wrap_reallocarray;

void *__wrap_malloc(size_t size)
{
    return allowed(1, size) ? __real_malloc(size) : NULL;
}

void *__wrap_calloc(size_t count, size_t size)
{
    return allowed(count, size) ? __real_calloc(count, size) : NULL;
}

void *__wrap_realloc(void *block, size_t size)
{
    return allowed(1, size) ? __real_realloc(block, size) : NULL;
}

void *__wrap_reallocarray(void *block, size_t count, size_t size)
{
    return allowed(count, size) ? __real_reallocarray(block, count, size) : NULL;
}

/* `opening` alone must be sound, so that it is the rest that is refused. */
static void assert_refused(fuzz_target *target, const char *opening, const char *rest)
{
    const char *whole = test_format("%s%s", opening, rest);
    cr_assert(target(opening, strlen(opening)), "%s", opening);
    asked = 0;
    capped = true;
    bool sound = target(whole, strlen(whole));
    capped = false;
    cr_assert_leq((size_t)asked, CAP_BYTES, "%.200s asked for %zu bytes", rest, (size_t)asked);
    cr_assert_not(sound, "%.200s was taken", rest);
}

static const char *repeated(const char *text, size_t times)
{
    size_t length = strlen(text);
    char *all = (char *)test_format("%*s", (int)(length * times), "");
    for (size_t at = 0; at < length * times; at++)
        all[at] = text[at % length];
    return all;
}

static void prepare(void)
{
    fuzz_prepare(test_directory());
}

TestSuite(bounds, .init = prepare);

#define AGENT "A0 (1{1#7 5=9} 2#$0)\n"
#define CAST "0 <b13 b0 h0 w0 0 0 1|1{1#7 5=9} 2#3 3=1 6#4096 7#5 "

Test(bounds, of_a_links_frames)
{
    assert_refused(fuzz_links, AGENT, "0 w-1 w-1 w-1 b8 z31");
    assert_refused(fuzz_links, AGENT, "0 (w-1 w-1 b8 z31)");
    assert_refused(fuzz_links, AGENT, "0 (z8)");
    assert_refused(fuzz_links, AGENT, "0 <b7 b0 h0 w0 -1 0 0||z8>");
    assert_refused(fuzz_links, AGENT, "0 <b7 b0 h0 w0 0x44000001 0 0||z8>");
    assert_refused(fuzz_links, AGENT, "0 <b7 b0 h0 w0 40 0 0||w-1 w-1 z32>");
    assert_refused(fuzz_links, AGENT, CAST "b42 v0x7fffffff>");
}

Test(bounds, of_a_casts_route)
{
    assert_refused(fuzz_links, AGENT, test_format(CAST "12{%s", repeated("1{1#8} 3{", 40)));
    assert_refused(fuzz_links, AGENT, CAST "12{1{1#$0} 2{v0 v1 v0xffffffff v0}}>");
    assert_refused(
        fuzz_links, AGENT,
        test_format(CAST "12{1{1#$0} %s}>", repeated("3{1{1#8} 2{v0 v1 v4096 v0}}", 1000)));
}

#define MESH "C 1#3 2=2 3{1#7} "

Test(bounds, of_a_mesh)
{
    assert_refused(fuzz_links, "P", MESH "4{1#4096 3{2{}} 4=0xffffffff} 6{2{}}");
    assert_refused(fuzz_links, "P", MESH "6{1\"a\" 1\"b\" 2{2{v65536 v65536} 3{v0 v0}}}");
    assert_refused(fuzz_meshes, "m a=2\n", "m a=65536,b=65536,c=99999999999999999999");
}

Test(bounds, of_a_transports_messages)
{
    assert_refused(fuzz_control, "", "c 1#7 2#$0 4{z5000}");
    assert_refused(fuzz_control, "c 1#7 2#$0\n", "c b138 b1 v0x7fffffff");
    assert_refused(fuzz_control, "c 1#7 2#$0\n", "e w-1 z8");
    assert_refused(fuzz_lanes, "", "d w1 w-1 0 1 0 8 1 0");
    assert_refused(fuzz_lanes, "", "d w2 w1 0 1 0 8 0x100000000 0");
    assert_refused(fuzz_lanes, "", "d w2 w1 0 1 8 -8 1 0");
    assert_refused(fuzz_lanes, "", "d w1 w1 0 1 0 8 3 0x8000000000000000");
}

#define HANDLE "1#7 2{z16} 4=3 5=5 6=1 7=96 "

Test(bounds, of_shapes)
{
    assert_refused(fuzz_handles, "h " HANDLE, "10{v0x100000000 v0x100000000}");
    assert_refused(fuzz_handles, "",
                   "t 1{" HANDLE "} 2{1\"w\" 2=11 3{v4 v6} 6{v0x4000000000000000 v1}}");
}

Test(bounds, of_messages_and_packets)
{
    assert_refused(fuzz_messages, "", test_format("e 1{2{%s}}", repeated("2{}", 65000)));
    assert_refused(fuzz_messages, "", "P w-1");
    assert_refused(fuzz_messages, "", "S \"0g\"");
}

Test(bounds, of_a_host_list)
{
    assert_refused(fuzz_text, "la,", test_format("n%s", repeated("[1,1]", 40)));
}
