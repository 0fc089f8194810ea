/* Holds a pod's namespaces open, as Kubernetes's own pause image does. */

#include <signal.h>
#include <unistd.h>

int main(void)
{
    /* In a pod that shares its PIDs, orphans become ours: this has the kernel reap them. */
    signal(SIGCHLD, SIG_IGN);
    signal(SIGTERM, _exit);
    for (;;)
        pause();
}
