%% Each entry point runs until a file "end" exists.
-module(shop).
-export([main/0, in_the_vm/0, reloading/0]).

%% Spends 60%, 30% and 10% of its time below price, tax and ship.
main() -> until_the_end(fun checkout/0).

%% Each adds one, since a last call leaves no frame.
checkout() -> price() + tax() + ship() + 1.
price() -> spin(600000, 0) + 1.
tax() -> hd(lists:map(fun(Steps) -> spin(Steps, 0) + 1 end, [300000])) + 1.
ship() -> spin(100000, 0) + 1.

spin(0, Sum) -> Sum;
spin(Steps, Sum) -> spin(Steps - 1, (Sum + Steps) band 16#ffff).

%% Spends its time in built-in functions and the collector, which run on another stack.
in_the_vm() -> until_the_end(fun() -> digest(20) + 1 end).

digest(0) -> 0;
digest(Times) -> erlang:phash2(term_to_binary(lists:seq(1, 20000))) + digest(Times - 1).

%% Runs the module that a file "colour" names, in the memory that the one before it had.
reloading() -> until_the_end(fun() -> run(colour()) + 1 end).

colour() ->
    {ok, Name} = file:read_file("colour"),
    binary_to_atom(Name).

run(Colour) ->
    get(loaded) =:= Colour orelse unload(put(loaded, Colour)),
    case Colour of
        red -> run_red() + 1;
        tan -> run_tan() + 1
    end.

unload(undefined) -> true;
unload(Colour) -> code:delete(Colour), code:purge(Colour), timer:sleep(50).

run_red() -> red:spin(5000000) + 1.
run_tan() -> tan:spin(5000000) + 1.

until_the_end(Work) ->
    filelib:is_file("end") andalso halt(),
    [Work() || _ <- lists:seq(1, 10)],
    until_the_end(Work).
