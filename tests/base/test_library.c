#include "base/library.h"
#include "tests/support/support.h"

#include <math.h>

#define MATH_CALLS(X) X(cbrt) X(floor)

static struct {
    MATH_CALLS(LIBRARY_FIELD)
} math;

static library_call calls[] = {{"cbrt", NULL, &math.cbrt}, {"floor", NULL, &math.floor}};
static lazy_library libm = {
    .soname = "libm.so.6", .need = "roots need libm", .calls = calls, .call_count = 2};

static double half(double number)
{
    return number / 2;
}

Test(library, fills_in_the_pointers_that_are_not_set)
{
    math.floor = half;
    assert_ok(library_load(&libm));
    cr_assert_eq((int)(math.cbrt(1000) + 0.5), 10);
    cr_assert_eq(math.floor, half);
}

Test(library, that_is_missing_is_named_and_can_be_tried_again)
{
    libm.soname = "libcovey-absent.so.1";
    assert_fails(library_load(&libm), COVEY_UNAVAILABLE,
                 "roots need libm, and libcovey-absent.so.1 cannot be loaded");
    libm.soname = "libm.so.6";
    assert_ok(library_load(&libm));
}

Test(library, that_lacks_a_function_or_its_version_is_refused)
{
    calls[1].name = "ceiling";
    assert_fails(library_load(&libm), COVEY_UNAVAILABLE, "ceiling");
    calls[1] = (library_call){"floor", "GLIBC_99", &math.floor};
    assert_fails(library_load(&libm), COVEY_UNAVAILABLE, "GLIBC_99");
}
