%% Erlang/OTP on the actor workloads. Prints one figure for each repeat, in `covey bench`'s unit.
-module(actors).
-export([main/1, echo/0, count/1]).

main([Workload]) ->
    Measure = prepare(Workload),
    _WarmUp = Workload =:= idle orelse Measure(),
    [io:format("~f~n", [Measure()]) || _ <- lists:seq(1, repeats(Workload))],
    halt().

repeats(idle) -> 1;
repeats(_) -> 3.

ns_each(Count, Work) -> element(1, timer:tc(Work)) * 1000 / Count.

prepare(pingpong) -> round_trips(spawn(fun echo/0), 0, 1000000);
prepare(host_pingpong) -> prepare(remote_pingpong); % two nodes have only TCP between them
prepare(remote_pingpong) -> round_trips(spawn(other_node(), actors, echo, []), <<0:512>>, 20000);
prepare(counting) -> floods(node(), 3000000);
prepare(remote_counting) -> floods(other_node(), 300000);
prepare(ring) ->
    Main = self(),
    First = spawn(fun() -> receive {next, Next} -> hop(Next, Main) end end),
    Link = fun(_, Next) -> spawn(fun() -> hop(Next, Main) end) end,
    First ! {next, lists:foldl(Link, First, lists:seq(2, 1000))},
    fun() -> ns_each(3000000, fun() -> First ! 3000000, receive done -> ok end end) end;
prepare(spawntree) ->
    Main = self(),
    Grow = fun() -> spawn(fun() -> tree(Main, 0, 1000000) end), receive 499999500000 -> ok end end,
    fun() -> ns_each(1111111, Grow) end;
prepare(idle) ->
    fun() ->
        Before = erlang:memory(processes),
        lists:foreach(fun(_) -> spawn(fun echo/0) end, lists:seq(1, 500000)),
        erlang:garbage_collect(),
        (erlang:memory(processes) - Before) / 500000
    end.

other_node() ->
    {ok, _, Node} = peer:start(#{
        name => other, host => "localhost", args => ["-pa", filename:dirname(code:which(actors))]
    }),
    Node.

round_trips(Echo, Payload, Count) ->
    fun() -> ns_each(Count, fun() -> ping(Echo, Payload, Count) end) end.

ping(_, _, 0) -> ok;
ping(Echo, Payload, Left) ->
    Echo ! {self(), Payload},
    receive Payload -> ping(Echo, Payload, Left - 1) end.

echo() -> receive {From, Payload} -> From ! Payload, echo() end.

floods(Node, Count) ->
    Counter = spawn(Node, actors, count, [0]),
    fun() -> ns_each(Count, fun() -> Count = flood(Counter, Count) end) end.

flood(Counter, 0) -> Counter ! {get, self()}, receive Total -> Total end;
flood(Counter, Left) -> Counter ! increment, flood(Counter, Left - 1).

count(Total) ->
    receive
        increment -> count(Total + 1);
        {get, From} -> From ! Total, count(0)
    end.

hop(Next, Main) ->
    receive
        0 -> Main ! done;
        Left -> Next ! Left - 1
    end,
    hop(Next, Main).

tree(Parent, Number, 1) -> Parent ! Number;
tree(Parent, Number, Leaves) ->
    Me = self(),
    Each = Leaves div 10,
    [spawn(fun() -> tree(Me, Number + I * Each, Each) end) || I <- lists:seq(0, 9)],
    Parent ! lists:sum([receive Sum -> Sum end || _ <- lists:seq(1, 10)]).
