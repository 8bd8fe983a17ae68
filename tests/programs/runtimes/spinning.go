// Keeps a CPU busy until it is killed.
package main

import "fmt"

func main() {
	fmt.Println("ready")
	for value := uint64(1); value != 0; value |= 1 {
		value = (value ^ value>>29) * 1000003
	}
}
