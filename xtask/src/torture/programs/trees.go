// Builds and counts trees until standard input ends, which keeps the collector walking stacks.
package main

import (
	"fmt"
	"io"
	"os"
)

type tree struct{ left, right *tree }

func build(depth int) *tree {
	if depth == 0 {
		return nil
	}
	return &tree{build(depth - 1), build(depth - 1)}
}

func (t *tree) size() int {
	if t == nil {
		return 0
	}
	return 1 + t.left.size() + t.right.size()
}

func main() {
	fmt.Println("ready")
	done := make(chan error)
	go func() {
		_, err := io.ReadAll(os.Stdin)
		done <- err
	}()
	for build(14).size() == 1<<14-1 {
		select {
		case <-done:
			fmt.Println("passed")
			return
		default:
		}
	}
	os.Exit(1)
}
