import java.util.ArrayList;
import java.util.Collections;

/** Allocates, sorts and calls into the JVM and the C library, until it is killed. */
public class Sorter {
    static long total;

    public static void main(String[] arguments) {
        while (true) {
            ArrayList<String> labels = new ArrayList<>();
            for (int i = 0; i < 1000; i++) {
                labels.add(Integer.toString(i * 7919 % 1009));
            }
            Collections.sort(labels);
            total += new Throwable().getStackTrace().length + System.nanoTime();
        }
    }
}
