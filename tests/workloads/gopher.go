// Goroutines that compute, allocate, grow their stacks and make system calls, until killed.
package main

import (
	"os"
	"sort"
	"time"
)

var sink []byte
var total int

//go:noinline
func leaf(n int) int {
	sum := 0
	for i := 0; i < n; i++ {
		sum += i * i % 7
	}
	return sum
}

//go:noinline
func descend(depth int) int {
	if depth == 0 {
		return leaf(200000)
	}
	return descend(depth-1) + 1
}

//go:noinline
func chores(null *os.File) {
	numbers := make([]int, 2000)
	for i := range numbers {
		numbers[i] = i * 7919 % 2003
	}
	sort.Slice(numbers, func(a, b int) bool { return numbers[a] < numbers[b] })
	for i := 0; i < 100; i++ {
		sink = make([]byte, 4096)
		null.Write(sink)
		total += time.Now().Nanosecond()
	}
}

func main() {
	null, _ := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	for {
		done := make(chan int)
		go func() { done <- descend(20) }()
		chores(null)
		total += <-done
	}
}
