// Spends 60%, 30% and 10% of its time below Price, Tax and Ship, until a file "end" exists.
using System;
using System.IO;
using System.Runtime.CompilerServices;

namespace Shop;

static class Cart
{
    static long total;

    [MethodImpl(MethodImplOptions.NoInlining)]
    static long Spin(int steps)
    {
        long sum = 0;
        for (int i = 0; i < steps; i++) sum = sum * 31 + i;
        return sum;
    }

    // Each adds one, since a last call leaves no frame.
    [MethodImpl(MethodImplOptions.NoInlining)]
    static long Price<T>(T item) => Spin(600_000) + 1;

    [MethodImpl(MethodImplOptions.NoInlining)]
    static long Tax(Func<int, long> rule) => rule(300_000) + 1;

    [MethodImpl(MethodImplOptions.NoInlining)]
    static long Ship() => Spin(100_000) + 1;

    static void Main()
    {
        while (!File.Exists("end"))
            for (int i = 0; i < 10; i++) total += Price("book") + Tax(n => Spin(n) + 1) + Ship();
    }
}
