<?php
// A shop on Symfony and Twig. tools/shops/load.py says what its routes do.
namespace Shop;

use Symfony\Component\EventDispatcher\EventDispatcher;
use Symfony\Component\HttpFoundation\{Request, RequestStack, Response};
use Symfony\Component\HttpKernel\Controller\ControllerResolver;
use Symfony\Component\HttpKernel\EventListener\RouterListener;
use Symfony\Component\HttpKernel\HttpKernel;
use Symfony\Component\Routing\Matcher\UrlMatcher;
use Symfony\Component\Routing\{RequestContext, Route, RouteCollection};

require_once 'Symfony/Component/HttpKernel/autoload.php';
require_once 'Symfony/Component/Routing/autoload.php';
require_once 'Twig/autoload.php';

class Service
{
    const PAGE = '{% for item in items %}<li>{{ item.name }}: {{ item.cents }}</li>{% endfor %}';

    // Each season's prices have another type. The items form cycles, for the collector.
    function stock($season)
    {
        $items = [];
        for ($n = 0; $n < 300; $n++) {
            $cents = $n * 7919 % 10007;
            $item = (object) ['name' => 'item-' . base_convert($n * 7919, 10, 36)];
            $item->cents = [$cents, $cents + 0.0, "$cents"][$season];
            $items[] = $item->self = $item;
        }
        return $items;
    }

    // The template is compiled anew for each request, so its code is freed and its memory reused.
    function render($items)
    {
        $twig = new \Twig\Environment(new \Twig\Loader\ArrayLoader(['page' => self::PAGE]));
        return $twig->render('page', ['items' => $items]);
    }

    function catalog(Request $request)
    {
        $items = $this->stock($request->get('season'));
        usort($items, fn ($a, $b) => $a->cents <=> $b->cents);
        return new Response($this->render($items));
    }

    function each($items)
    {
        for ($round = 0; $round < 20; $round++) yield from $items;
    }

    function total($items)
    {
        $sum = 0;
        foreach ($this->each($items) as $item) $sum += $item->cents * 1.2;
        return $sum;
    }

    function order(Request $request)
    {
        $sum = $this->total($this->stock($request->get('season')));
        gc_collect_cycles();
        return new Response(hash('sha256', "$sum"));
    }

    function matches($items, $pattern)
    {
        $found = 0;
        foreach ($items as $item) {
            try {
                $found += preg_match($pattern, $item->name);
                if ($item->cents % 20 == 0) throw new \RuntimeException($item->name);
            } catch (\RuntimeException) {
                $found--;
            }
        }
        return $found;
    }

    function search(Request $request)
    {
        $season = $request->get('season');
        return new Response($this->matches($this->stock($season), "/([a-z]+)-(\\w*[$season-9])+$/"));
    }

    function collections()
    {
        $this->stock(0);
        return new Response(gc_collect_cycles());
    }
}

$routes = new RouteCollection();
foreach (['catalog', 'order', 'search', 'collections'] as $page) {
    $routes->add($page, new Route("/$page", ['_controller' => [new Service(), $page]]));
}
$requests = new RequestStack();
$events = new EventDispatcher();
$events->addSubscriber(new RouterListener(new UrlMatcher($routes, new RequestContext()), $requests));
(new HttpKernel($events, new ControllerResolver(), $requests))->handle(Request::createFromGlobals())->send();
