<?php
// Takes each way of calling a function in turn. It first prints the lines of each one's callers, as
// PHP's own backtrace has them.
namespace Shop;

function spin($way)
{
    if ($GLOBALS['lines'] !== null) $GLOBALS['lines'][$way] = array_column(debug_backtrace(), 'line');
    $x = 1;
    for ($i = 0; $i < 30000; $i++) $x = ($x * 31 + $i) & 0xffff; // at the first loop
    for ($i = 0; $i < 10000; $i++) $x = ($x * 31 + $i) & 0xffff; // at the second loop
    return $x;
}

trait Rounding
{
    function round() { spin('trait'); }
}

class Cart
{
    use Rounding;

    static function create() { spin('static'); return new Cart(); }
    function __call($name, $arguments) { spin('magic'); }
    function __get($name) { return spin('getter'); }
    function __destruct() { spin('destructor'); }

    function total()
    {
        $each = function () { spin('closure'); };
        $each();
    }

    function sort()
    {
        $items = [2, 1];
        usort($items, fn ($a, $b) => spin('callback'));
    }

    function load() { require __DIR__ . '/included.php'; }
}

function produce() { yield spin('generator'); }
function relay() { yield from produce(); }
function forward() { yield from relay(); }
function consume() { foreach (forward() as $each); }
function in_fiber() { spin('fiber'); }
function fail() { spin('thrown'); throw new \Exception(); }
function descend($depth) { $depth ? descend($depth - 1) : spin('recursion'); }
function bounce($depth) { $depth ? array_map('Shop\bounce', [$depth - 1]) : spin('through C'); }
function search() { return preg_match('/(?:a|b\d*)+c$/', str_repeat('ab12', 200) . 'x' . str_repeat('ac', 30) . 'x'); }

// The type keeps changing, so a trace is left by a side exit.
function wobble($items)
{
    $text = '';
    for ($i = 0; $i < 6000; $i++) { $copy = $items[$i % 6]; $text = is_array($copy) ? 'a' : "$copy"; }
}

function shapes($anonymous)
{
    $cart = Cart::create();
    $cart->round();
    $cart->total();
    $cart->sort();
    $cart->missing();
    $cart->missing;
    $cart->load();
    $cart = null;
    $anonymous->visit();
    consume();
    evaluated();
    descend(100);
    bounce(20);
    try { fail(); } catch (\Exception $error) { }
    if (class_exists('Fiber')) (new \Fiber('Shop\in_fiber'))->start();
    search();
    wobble([1, 'a', 2.5, [], null, true]);
}

eval('namespace Shop; function evaluated() { spin("eval"); }');
$anonymous = new class { function visit() { spin('anonymous'); } };
for ($lines = []; true; $lines = null) {
    shapes($anonymous);
    if ($lines) echo json_encode($lines), "\n";
}
