import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.math.BigDecimal;
import java.net.InetSocketAddress;
import java.net.URI;
import java.util.List;
import java.util.stream.IntStream;

/** A service that is slower than it should be. Its profile shows why. */
public class Orders {
    record Line(String product, BigDecimal price) {}

    static final List<Line> ORDER =
        IntStream.range(0, 2000).mapToObj(n -> new Line("sku-" + n, BigDecimal.valueOf(n, 2))).toList();

    static boolean isTaxed(Line line) {
        return line.product().matches("sku-\\d*[1-9]"); // Compiles the pattern at every call.
    }

    static BigDecimal total() {
        return ORDER.stream().filter(Orders::isTaxed).map(Line::price).reduce(BigDecimal.ZERO, BigDecimal::add);
    }

    static void handle(HttpExchange exchange) throws IOException {
        byte[] body = total().toString().getBytes();
        exchange.sendResponseHeaders(200, body.length);
        try (var out = exchange.getResponseBody()) {
            out.write(body);
        }
    }

    public static void main(String[] arguments) throws Exception {
        System.setProperty("sun.net.httpserver.nodelay", "true");
        HttpServer server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
        server.createContext("/", Orders::handle);
        server.start();
        // It is its own customer, so that there is something to see.
        var address = URI.create("http://127.0.0.1:" + server.getAddress().getPort()).toURL();
        while (true) {
            try (var reply = address.openStream()) {
                reply.readAllBytes();
            }
            Thread.sleep(10);
        }
    }
}
