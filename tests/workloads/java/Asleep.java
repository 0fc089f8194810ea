// Prints its own stack trace, and blocks on that same line. By then the stack has interpreted,
// compiled and inlined frames, and one that has been deoptimized.
import java.util.Arrays;
import java.util.function.IntSupplier;

public class Asleep {
    static class Price { int cents() { return 1; } }
    static class Sale extends Price { int cents() { return 2; } }

    static Price price = new Price();
    static Runnable hook = () -> {};

    static int gr\u00f6\u00dfe() {
        return apart();
    }

    static int apart() {
        hook.run();
        return 0;
    }

    // It is compiled for a Price that has no subclass.
    static int total() {
        return price.cents()
            + gr\u00f6\u00dfe();
    }

    static int apartToo(IntSupplier work) {
        return work.getAsInt();
    }

    static void rest() {
        try {
            Class.forName("Asleep$Sale");
            System.out.println(Arrays.toString(new Throwable().getStackTrace())); System.in.read();
        } catch (Exception failure) {
            throw new IllegalStateException(failure);
        }
    }

    public static void main(String[] arguments) {
        Runnable last = Asleep::rest;
        for (int i = 0; i <= 20_000; i++) {
            if (i == 20_000) hook = last;
            apartToo(() -> total());
        }
    }
}
