import java.io.File;

/** Spins in `early`; in `late`, compiled only then, once a file "late" exists; ends on "end". */
public class Hot {
    static volatile double result;

    static double early(int n) {
        double sum = 0;
        for (int i = 0; i < n; i++) sum += Math.sqrt(i);
        return sum;
    }

    static double late(int n) {
        double sum = 0;
        for (int i = 0; i < n; i++) sum += Math.sqrt(i + 1);
        return sum;
    }

    public static void main(String[] arguments) {
        while (!new File("late").exists()) result = early(1_000_000);
        while (!new File("end").exists()) result = late(1_000_000);
    }
}
