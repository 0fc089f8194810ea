/** Spins in `early` for a quarter of the time, for ever. */
public class Hot {
    static volatile double result;

    static double early(int n) {
        double sum = 0;
        for (int i = 0; i < n; i++) sum += Math.sqrt(i);
        return sum;
    }

    public static void main(String[] arguments) throws InterruptedException {
        while (true) {
            result = early(1_000_000);
            Thread.sleep(7);
        }
    }
}
