package main

import (
	"os"
	"runtime"
	"syscall"
	"time"
)

func main() {
	// Only a signal can take the processor from this loop, which the collector needs to do.
	go func() {
		for {
		}
	}()
	time.Sleep(time.Millisecond)
	runtime.GC()

	asPlain := &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 1000, Gid: 1000}, Setsid: true}
	child, err := os.StartProcess("/usr/bin/id", []string{"id"}, &os.ProcAttr{Files: []*os.File{nil, os.Stdout}, Sys: asPlain})
	if err != nil {
		panic(err)
	}
	state, _ := child.Wait()
	println(state.String())
}
