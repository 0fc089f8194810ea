// A shop on embedded Jetty. tools/shops/load.py says what its routes do.
package shop;

import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.lang.reflect.Proxy;
import java.math.BigDecimal;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.util.*;
import java.util.function.IntFunction;
import java.util.regex.Pattern;
import java.util.stream.*;
import javax.servlet.http.*;
import org.eclipse.jetty.server.*;
import org.eclipse.jetty.server.handler.gzip.GzipHandler;
import org.eclipse.jetty.servlet.*;

public class Service {
    interface Pricing {
        double apply(Item item);
    }

    static class Item {
        final String name;
        final int cents;

        Item(int n) {
            name = "item-" + Integer.toString(n * 7919, 36);
            cents = n * 7919 % 10007;
        }
    }

    static class Plain implements Pricing {
        public double apply(Item item) {
            return item.cents;
        }
    }

    static class Sale implements Pricing {
        public double apply(Item item) {
            return BigDecimal.valueOf(item.cents).movePointLeft(1).doubleValue();
        }
    }

    static final Deque<Object> RECENT = new ArrayDeque<>();

    static List<Item> stock() {
        List<Item> items = IntStream.range(0, 300).mapToObj(Item::new).collect(Collectors.toList());
        synchronized (RECENT) {
            RECENT.add(items);
            if (RECENT.size() > 200) RECENT.remove();
        }
        return items;
    }

    static Pricing pricing(int season) {
        if (season == 0) return new Plain();
        if (season == 1) return new Sale();
        return (Pricing) Proxy.newProxyInstance(
            Service.class.getClassLoader(),
            new Class<?>[] {Pricing.class},
            (proxy, method, arguments) -> method.invoke(new Sale(), arguments));
    }

    static String render(List<Item> items) {
        StringBuilder page = new StringBuilder();
        for (Item item : items) page.append(String.format("<li>%s: %d</li>", item.name, item.cents));
        return page.toString();
    }

    static String catalog(int season) {
        List<Item> items = stock();
        items.sort(season == 0 ? Comparator.comparing(item -> item.name) : (a, b) -> a.cents - b.cents);
        return render(items);
    }

    static double total(List<Item> items, Pricing pricing) {
        double sum = 0;
        for (int round = 0; round < 30; round++) for (Item item : items) sum += pricing.apply(item);
        return sum;
    }

    static String order(int season) {
        try {
            byte[] receipt = ("" + total(stock(), pricing(season))).getBytes(StandardCharsets.UTF_8);
            return Base64.getEncoder().encodeToString(MessageDigest.getInstance("SHA-256").digest(receipt));
        } catch (java.security.NoSuchAlgorithmException missing) {
            throw new IllegalStateException(missing);
        }
    }

    static int matches(List<Item> items, Pattern pattern) {
        int found = 0;
        for (Item item : items) {
            try {
                if (pattern.matcher(item.name).find()) found++;
                if (item.cents % 20 == 0) throw new NoSuchElementException(item.name);
            } catch (NoSuchElementException soldOut) {
                found--;
            }
        }
        return found;
    }

    static String search(int season) {
        return "" + matches(stock(), Pattern.compile("([a-z]+)-(\\w*[" + season + "-9])+$"));
    }

    static String collections(int season) {
        return "" + ManagementFactory.getGarbageCollectorMXBeans().stream().mapToLong(each -> each.getCollectionCount()).sum();
    }

    static ServletHolder route(IntFunction<String> page) {
        return new ServletHolder(new HttpServlet() {
            protected void doGet(HttpServletRequest request, HttpServletResponse response) throws IOException {
                response.setContentType("text/html");
                response.getWriter().write(page.apply(Integer.parseInt(request.getParameter("season"))));
            }
        });
    }

    public static void main(String[] arguments) throws Exception {
        ServletContextHandler routes = new ServletContextHandler();
        routes.setGzipHandler(new GzipHandler());
        routes.addServlet(route(Service::catalog), "/catalog");
        routes.addServlet(route(Service::order), "/order");
        routes.addServlet(route(Service::search), "/search");
        routes.addServlet(route(Service::collections), "/collections");
        Server server = new Server(new InetSocketAddress("127.0.0.1", 0));
        server.setHandler(routes);
        server.start();
        System.out.println("ready on port " + server.getURI().getPort());
    }
}
