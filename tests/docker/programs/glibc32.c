#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static void report(const char *name, int worked) { printf("%s: %s\n", name, worked ? "ok" : strerror(errno)); }

static void *nothing(void *argument) { return argument; }

int main(void) {
    pthread_t thread;
    struct stat status;
    report("thread", !(errno = pthread_create(&thread, NULL, nothing, NULL)) && !pthread_join(thread, NULL));
    report("child", system("touch file") == 0);
    report("chown", chown("file", 100000, 100000) == 0);
    report("stat", stat("file", &status) == 0 && status.st_uid == 100000);
    report("sleep", nanosleep(&(struct timespec){.tv_nsec = 1000}, NULL) == 0);
    report("shared memory", shmget(IPC_PRIVATE, 4096, 0600) >= 0);
    report("socket", socket(AF_INET, SOCK_STREAM, 0) >= 0);
    report("user namespace", unshare(CLONE_NEWUSER) == 0);
    report("setuid", setuid(1000) == 0);
}
