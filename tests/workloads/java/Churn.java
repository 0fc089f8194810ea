// Loads and unloads classes that differ only in their names, so that each takes the memory of the
// last. Class GenNNNNN is the only caller of the method `by` and NNNNN % 3.
import java.nio.file.*;
import static java.nio.charset.StandardCharsets.ISO_8859_1;

public class Churn extends ClassLoader {
    static volatile long sink;
    static int serial;

    static void spin() { long x = sink; for (long i = 0; i < 300; i++) x = x * 31 + (x >>> 7); sink = x; }
    static void by0() { spin(); }
    static void by1() { spin(); }
    static void by2() { spin(); }

    public static void work() {
        if (serial % 3 == 0) by0(); else if (serial % 3 == 1) by1(); else by2();
    }

    static void runOne(String template) throws Exception {
        byte[] bytes = template.replace("Gen00000", String.format("Gen%05d", ++serial)).getBytes(ISO_8859_1);
        Class<?> made = new Churn().defineClass(null, bytes, 0, bytes.length);
        Runnable each = (Runnable) made.getConstructor().newInstance();
        // Some are compiled, and some outlast the agent's reading of them.
        long end = System.nanoTime() + (serial % 4 == 0 ? 200_000_000 : 10_000_000);
        while (System.nanoTime() < end) each.run();
    }

    public static void main(String[] arguments) throws Exception {
        Path path = Paths.get(System.getProperty("java.class.path"), "Churn$Gen00000.class");
        String template = new String(Files.readAllBytes(path), ISO_8859_1);
        for (;;) {
            runOne(template);
            System.gc();
        }
    }

    public static class Gen00000 implements Runnable {
        public void run() { for (int i = 0; i < 20; i++) work(); }
    }
}
