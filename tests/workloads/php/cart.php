<?php
// A program of known shape. tools/shops/shape.py describes it, and reads the comments "at ...".
namespace Shop;

class Cart
{
    const UNIT = 160000;
    private $sum = 0;

    function price($steps)
    {
        $x = $this->sum; for ($i = 0; $i < $steps; $i++) $x = ($x * 31 + 1) & 0xffffff; $this->sum = $x; // at price
    }

    function tax($unit)
    {
        $this->price(6 * $unit); // at tax
    }

    function discount($unit)
    {
        $this->price(3 * $unit); // at discount
    }

    function weigh($unit)
    {
        $this->price($unit); // at weigh
    }

    function ship($unit)
    {
        array_map([$this, 'weigh'], [$unit]); // at ship
    }

    function checkout($unit)
    {
        $this->tax($unit); // at checkout tax
        $this->discount($unit); // at checkout discount
        $this->ship($unit); // at checkout ship
    }

    function layers($depth, $unit)
    {
        if ($depth > 1) $this->layers($depth - 1, $unit); // at layers layers
        else $this->checkout($unit); // at layers checkout
    }

    function rest($ms)
    {
        usleep(1000 * $ms); // at rest
    }

    function warmUp()
    {
        for ($i = 0; $i < 500; $i++) $this->layers(3, 20);
    }

    function serve($depth, $restMs, $end)
    {
        while (microtime(true) < $end) {
            $unit = (self::UNIT >> 1) + mt_rand(0, self::UNIT);
            $this->layers($depth, $unit); // at serve layers
            if ($restMs > 0) $this->rest($restMs); // at serve rest
        }
    }
}

[, $depth, $restMs, $seconds] = array_map('intval', $argv);
$cart = new Cart();
$cart->warmUp();
echo "ready\n";
$start = function () use ($cart, $depth, $restMs, $seconds) {
    $cart->serve($depth, $restMs, microtime(true) + $seconds);
};
$start();
