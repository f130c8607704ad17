/*
 * Declares an actor type, in C, with every function's signature checked at compile time:
 *
 *     COVEY_ACTOR(trainer, Trainer, COVEY_ON(Step, step, on_step), COVEY_DEDICATED);
 *
 * defines `const covey_actor_type trainer`, whose state is a `Trainer`, from up to 64 of the
 * entries below. `Type` and `prefix` are protobuf-c's two names for a message. Names that end in an
 * underscore are private.
 */
#ifndef COVEY_ACTOR_MACROS_H
#define COVEY_ACTOR_MACROS_H

/** `covey_status function(covey_ctx *, State *, const Type *)` handles that message. */
#define COVEY_ON(Type, prefix, function) (ON_, Type, prefix, function)

/** The same, for the spawn's message. */
#define COVEY_INIT(Type, prefix, function) (INIT_, Type, prefix, function)

/** `void function(covey_ctx *, State *, covey_status, const char *cause)` */
#define COVEY_CLEANUP(function) (CLEANUP_, _, _, function)

/** `covey_status function(covey_ctx *, State *, const covey_failure *)` */
#define COVEY_ON_FAILURE(function) (FAILURE_, _, _, function)

#define COVEY_DEDICATED (DEDICATED_, _, _, _)

/** A list of actor types that ends in NULL. */
#define COVEY_TYPES(...) ((const covey_actor_type *const[]){__VA_ARGS__ __VA_OPT__(, ) NULL})

/* clang-format off */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define COVEY_ACTOR(type, State, ...)                                                              \
    COVEY_EACH_(COVEY_DEFINE_, type, State, __VA_ARGS__)                                           \
    static const covey_handler type##_handlers_[] = {                                              \
        COVEY_EACH_(COVEY_ROW_, type, State, __VA_ARGS__) {0, NULL, NULL, NULL}};                  \
    const covey_actor_type type = {                                                                \
        .size = sizeof(covey_actor_type),                                                          \
        .name = #type,                                                                             \
        .state_size = sizeof(State),                                                               \
        .handlers = type##_handlers_,                                                              \
        .handler_count = sizeof type##_handlers_ / sizeof(covey_handler) - 1,                      \
        COVEY_EACH_(COVEY_FIELD_, type, State, __VA_ARGS__)}

#define COVEY_IS_(function, ...) _Generic(&(function), __VA_ARGS__: 1, default: 0)

#define COVEY_TRAMPOLINE_(name, State, Type, prefix, function)                                     \
    _Static_assert(COVEY_IS_(prefix##__init, void (*)(Type *)),                                    \
                   #prefix " is not the prefix of " #Type);                                        \
    _Static_assert(COVEY_IS_(function, covey_status (*)(covey_ctx *, State *, const Type *)),      \
                   #function " must take (covey_ctx *, " #State " *, const " #Type " *)");         \
    static covey_status name(covey_ctx *ctx, void *state, const void *message)                     \
    {                                                                                              \
        return function(ctx, state, message);                                                      \
    }

#define COVEY_DEFINE_ON_(type, State, Type, prefix, function)                                       \
    COVEY_TRAMPOLINE_(type##_on_##prefix##_, State, Type, prefix, function)
#define COVEY_DEFINE_INIT_(type, State, Type, prefix, function)                                     \
    COVEY_TRAMPOLINE_(type##_init_, State, Type, prefix, function)                                 \
    static const covey_handler type##_init_row_ = {                                                \
        sizeof(covey_handler), #function, &prefix##__descriptor, type##_init_};
#define COVEY_DEFINE_CLEANUP_(type, State, Type, prefix, function)                                  \
    _Static_assert(COVEY_IS_(function, void (*)(covey_ctx *, State *, covey_status, const char *)),\
                   #function " must take (covey_ctx *, " #State " *, covey_status, const char *)");\
    static void type##_cleanup_(covey_ctx *ctx, void *state, covey_status status, const char *why) \
    {                                                                                              \
        function(ctx, state, status, why);                                                         \
    }
#define COVEY_DEFINE_FAILURE_(type, State, Type, prefix, function)                                  \
    _Static_assert(                                                                                \
        COVEY_IS_(function, covey_status (*)(covey_ctx *, State *, const covey_failure *)),        \
        #function " must take (covey_ctx *, " #State " *, const covey_failure *)");                \
    static covey_status type##_failure_(covey_ctx *ctx, void *state, const covey_failure *failure) \
    {                                                                                              \
        return function(ctx, state, failure);                                                      \
    }
#define COVEY_DEFINE_DEDICATED_(...)

#define COVEY_ROW_ON_(type, State, Type, prefix, function)                                          \
    {sizeof(covey_handler), #function, &prefix##__descriptor, type##_on_##prefix##_},
#define COVEY_ROW_INIT_(...)
#define COVEY_ROW_CLEANUP_(...)
#define COVEY_ROW_FAILURE_(...)
#define COVEY_ROW_DEDICATED_(...)

#define COVEY_FIELD_ON_(...)
#define COVEY_FIELD_INIT_(type, ...) .init = &type##_init_row_,
#define COVEY_FIELD_CLEANUP_(type, ...) .cleanup = type##_cleanup_,
#define COVEY_FIELD_FAILURE_(type, ...) .on_failure = type##_failure_,
#define COVEY_FIELD_DEDICATED_(...) .dedicated = true,

/* Applies `pass` to each entry. The preprocessor cannot recurse, so each rescan takes one more. */
#define COVEY_EACH_(pass, type, State, ...)                                                        \
    __VA_OPT__(COVEY_RESCAN64_(COVEY_STEP_(pass, type, State, __VA_ARGS__)))
#define COVEY_STEP_(pass, type, State, entry, ...)                                                 \
    COVEY_APPLY_(pass, type, State, COVEY_OPEN_ entry)                                             \
    __VA_OPT__(COVEY_AGAIN_ COVEY_PARENS_(pass, type, State, __VA_ARGS__))
#define COVEY_AGAIN_() COVEY_STEP_
#define COVEY_PARENS_ ()
#define COVEY_OPEN_(...) __VA_ARGS__
#define COVEY_APPLY_(...) COVEY_PASTE_(__VA_ARGS__)
#define COVEY_PASTE_(pass, type, State, kind, ...) pass##kind(type, State, __VA_ARGS__)
#define COVEY_RESCAN64_(...) COVEY_RESCAN16_(COVEY_RESCAN16_(COVEY_RESCAN16_(__VA_ARGS__)))
#define COVEY_RESCAN16_(...) COVEY_RESCAN4_(COVEY_RESCAN4_(COVEY_RESCAN4_(COVEY_RESCAN4_(__VA_ARGS__))))
#define COVEY_RESCAN4_(...) COVEY_RESCAN1_(COVEY_RESCAN1_(COVEY_RESCAN1_(COVEY_RESCAN1_(__VA_ARGS__))))
#define COVEY_RESCAN1_(...) __VA_ARGS__
// NOLINTEND(bugprone-macro-parentheses)
/* clang-format on */

#endif
