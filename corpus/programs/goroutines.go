// Goroutines that grow their stacks, are preempted by signals, and recover from a nil pointer.
package main

import (
	"fmt"
	"runtime"
	"sync/atomic"
)

func depth(n int) int {
	if n == 0 {
		return 0
	}
	return 1 + depth(n-1)
}

func main() {
	var stop int32
	go func() {
		for atomic.LoadInt32(&stop) == 0 {
		}
	}()
	results := make(chan int)
	for i := 0; i < 8; i++ {
		go func(i int) { results <- depth(1000 * i) }(i)
	}
	sum := 0
	for i := 0; i < 8; i++ {
		sum += <-results
		runtime.GC()
	}
	atomic.StoreInt32(&stop, 1)
	defer func() { fmt.Println(sum, recover()) }()
	var nothing *int
	sum += *nothing
}
