// The C++ Actor Framework on the actor workloads. Prints one figure for each repeat, in ns.
#include <caf/all.hpp>
#include <chrono>
#include <cstdio>
#include <string>

using namespace caf;

template <class Work> static void measure(int count, Work work)
{
    work();
    for (int repeat = 0; repeat < 3; repeat++) {
        auto start = std::chrono::steady_clock::now();
        work();
        std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
        printf("%f\n", time.count() / count);
    }
}

static behavior echo()
{
    return {[](int number) { return number; }};
}

static behavior ping(event_based_actor *self, actor other, actor main, int count)
{
    self->send(other, count);
    return {[=](int left) {
        if (left)
            return self->send(other, left - 1);
        self->send(main, 0);
        self->quit();
    }};
}

static behavior counter(stateful_actor<int> *self)
{
    self->state = 0;
    return {[=](int) { self->state++; }, [=](actor main) { self->send(main, self->state); }};
}

static behavior hop(stateful_actor<actor> *self, actor next, actor main)
{
    self->state = next;
    return {[=](actor other) { self->state = other; },
            [=](int left) { self->send(left ? self->state : main, left - 1); }};
}

struct partial_sum {
    int64_t value = 0;
    int children = 0;
};

static behavior tree(stateful_actor<partial_sum> *self, actor parent, int64_t number, int leaves)
{
    if (leaves == 1) {
        self->send(parent, number);
        return {};
    }
    for (int i = 0; i < 10; i++)
        self->spawn(tree, actor_cast<actor>(self), number + i * (leaves / 10), leaves / 10);
    return {[=](int64_t value) {
        self->state.value += value;
        if (++self->state.children == 10) {
            self->send(parent, self->state.value);
            self->quit();
        }
    }};
}

int main(int argc, char **argv)
{
    std::string workload = argc == 2 ? argv[1] : "";
    actor_system_config config;
    actor_system system{config};
    scoped_actor self{system};
    actor me = actor_cast<actor>(self);
    auto wait = [&] { self->receive([](int) {}); };
    const int count = 1000000;

    if (workload == "pingpong") {
        actor other = system.spawn(echo);
        measure(count, [&] {
            system.spawn(ping, other, me, count);
            wait();
        });
    } else if (workload == "counting") {
        actor other = system.spawn(counter);
        measure(count, [&] {
            for (int i = 0; i < count; i++)
                self->send(other, i);
            self->send(other, me);
            wait();
        });
    } else if (workload == "ring") {
        actor first = system.spawn(hop, actor{}, me), next = first;
        for (int i = 1; i < 1000; i++)
            next = system.spawn(hop, next, me);
        self->send(first, next);
        measure(count, [&] {
            self->send(first, count);
            wait();
        });
    } else if (workload == "spawntree") {
        measure(1111111, [&] {
            system.spawn(tree, me, int64_t{0}, 1000000);
            self->receive([](int64_t) {});
        });
    }
    fflush(stdout);
    _Exit(0); // The system's destructor would wait for the actors that are left.
}
