// Each way in which one method can call another, in a short loop that a test can step through.
// A method whose name begins with "via" is called by `round`, and by nothing else.
import java.lang.invoke.*;
import java.util.function.IntUnaryOperator;

public class Calls {
    interface Shape { int area(int n); }
    static abstract class Base implements Shape { abstract int side(int n); public int area(int n) { return n; } }
    static class A extends Base { int side(int n) { return n + 1; } public int area(int n) { return n * 2; } }
    static class B extends Base { int side(int n) { return n + 2; } public int area(int n) { return n * 3; } }
    static class C extends Base { int side(int n) { return n + 3; } }

    static final Base[] SHAPES = {new A(), new B(), new C()};
    static final RuntimeException FAILURE = new RuntimeException();
    static MethodHandle handle;
    static IntUnaryOperator lambda = n -> n + 1;
    static Object[] objects = new Object[40];
    static volatile Object kept;
    static volatile long sink;

    // The tests keep these two from being compiled, and the next two from being inlined.
    static int slow(int a, int b, int c, int d, int e, int f, int g, int h) { int i = a + h; return apart(i, b, c, d, e, f, g, h); }
    static synchronized long slowToo(int n) { return (long) Math.sqrt(n) + System.nanoTime(); }
    static int apart(int a, int b, int c, int d, int e, int f, int g, int h) { return a + b + c + d + e + f + g + h; }
    static void apartFailing() { throw FAILURE; }
    static int target(int n) { return n + 5; }

    static int viaAdapters(int n) { return slow(n, 1, 2, 3, 4, 5, 6, 7) + (int) slowToo(n); }
    static int viaVtable(int n) { return SHAPES[n % 3].side(n); }
    static int viaItable(int n) { return ((Shape) SHAPES[n % 3]).area(n); }
    static int viaLambda(int n) { return lambda.applyAsInt(n); }
    static int viaHandle(int n) throws Throwable { return (int) handle.invokeExact(n); }
    static int viaNative(int n) { return Runtime.getRuntime().freeMemory() > 0 ? n : 0; }
    static int viaIntrinsics(int n) { System.arraycopy(objects, 0, objects, 1, 20 + n % 7); return (int) Math.log(n); }
    static int viaAllocation(int n) { kept = objects[n % 40] = new int[n % 5]; return n; }
    static int viaException(int n) { try { apartFailing(); return 0; } catch (RuntimeException e) { return n; } }

    static void round(int n) throws Throwable {
        sink = viaAdapters(n) + viaVtable(n) + viaItable(n) + viaLambda(n) + viaHandle(n) + viaNative(n)
            + viaIntrinsics(n) + viaAllocation(n) + viaException(n);
    }

    public static void main(String[] arguments) throws Throwable {
        handle = MethodHandles.lookup().findStatic(Calls.class, "target", MethodType.methodType(int.class, int.class));
        int warmUp = Integer.parseInt(arguments[0]);
        for (int n = 1;; n = n % 1000000 + 1) {
            round(n);
            if (--warmUp == 0) System.out.println("ready");
        }
    }
}
