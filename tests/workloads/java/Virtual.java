// Virtual threads that yield at the bottom of a deep stack, and then work on their way back up.
// `work` is always below `task`, `outer`, and as many calls of `descend` as its name says.
import java.lang.reflect.Method;

public class Virtual {
    static volatile long sink;
    static volatile Object garbage;

    static void work(long steps) { long x = sink; for (long i = 0; i < steps; i++) x = x * 31 + (x >>> 7); sink = x; garbage = new byte[4000]; }
    static void workAt60() { Thread.yield(); work(20000); }
    static void workAt30() { work(20000); }

    static void descend(int depth, long a, long b, long c, long d, long e, long f, long g) {
        if (depth == 60) workAt60(); else descend(depth + 1, b, c, d, e, f, g, a);
        if (depth == 30) workAt30();
    }

    static void outer() { descend(1, 1, 2, 3, 4, 5, 6, 7); }
    static void task() { for (int i = 0; i < 200; i++) outer(); }

    public static void main(String[] arguments) throws Exception {
        // By reflection, so that one compiler serves every version.
        Method start = Thread.class.getMethod("startVirtualThread", Runnable.class);
        for (;;) {
            Thread[] threads = new Thread[4];
            for (int i = 0; i < threads.length; i++) threads[i] = (Thread) start.invoke(null, (Runnable) Virtual::task);
            for (Thread each : threads) each.join();
        }
    }
}
