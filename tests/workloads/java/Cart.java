// A program of known shape. tools/shops/shape.py describes it, and reads the comments "at ...".
package shop;

import java.util.Random;

public class Cart {
    static final long UNIT = 600_000;
    static final Cart CART = new Cart();
    volatile long sum;

    // A loop over an int may have no safepoint, and then the JVM records nothing of where it is.
    void price(long steps) {
        long x = sum; for (long i = 0; i < steps; i++) x = x * 31 + (x >>> 7) + 1; sum = x; // at price
    }

    void tax(long unit) {
        price(6 * unit); // at tax
    }

    void discount(long unit) {
        price(3 * unit); // at discount
    }

    void weigh(long unit) {
        price(unit); // at weigh
    }

    native void relay(long unit);

    void ship(long unit) {
        relay(unit); // at ship
    }

    void checkout(long unit) {
        tax(unit); // at checkout tax
        discount(unit); // at checkout discount
        ship(unit); // at checkout ship
    }

    void layers(int depth, long unit) {
        if (depth > 1) layers(depth - 1, unit); // at layers layers
        else checkout(unit); // at layers checkout
    }

    void rest(long ms) throws InterruptedException {
        Thread.sleep(ms); // at rest
    }

    void warmUp() {
        for (int i = 0; i < 50_000; i++) layers(3, 20);
    }

    void serve(int depth, long restMs, long end) throws InterruptedException {
        Random random = new Random(1);
        while (System.currentTimeMillis() < end) {
            long unit = UNIT / 2 + random.nextInt((int) UNIT);
            layers(depth, unit); // at serve layers
            if (restMs > 0) rest(restMs); // at serve rest
        }
    }

    public static void main(String[] arguments) {
        System.load(System.getenv("RELAY"));
        int depth = Integer.parseInt(arguments[0]);
        long restMs = Long.parseLong(arguments[1]), seconds = Long.parseLong(arguments[2]);
        CART.warmUp();
        System.out.println("ready");
        new Thread(() -> {
            try {
                CART.serve(depth, restMs, System.currentTimeMillis() + 1000 * seconds);
            } catch (InterruptedException end) {
                System.exit(1);
            }
        }).start();
    }
}
