// Writes Go's own CPU and heap profiles into the current folder.
package main

import (
	"os"
	"runtime"
	"runtime/pprof"
	"syscall"
)

var kept [][]byte
var total int

func inlined(i int) int { return i * i % 7 }

//go:noinline
func spin() {
	for i := 0; i < 1000000; i++ {
		total += inlined(i)
	}
}

func main() {
	cpu, _ := os.Create("cpu.pprof")
	pprof.StartCPUProfile(cpu)
	for used := (syscall.Rusage{}); used.Utime.Nano() < 4e8; syscall.Getrusage(0, &used) {
		spin()
		kept = append(kept, make([]byte, 1<<16))
	}
	pprof.StopCPUProfile()
	runtime.GC()
	heap, _ := os.Create("heap.pprof")
	pprof.WriteHeapProfile(heap)
}
