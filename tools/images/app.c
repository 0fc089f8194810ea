/* The services of a small shop, to be profiled in pods.
 *
 *     app [SERVICE [PERCENT]]
 *
 * SERVICE keeps PERCENT of one CPU busy, 10 by default, in functions that only it calls. The
 * checkout spends 60% of that on pricing, 30% on signing and 10% on rendering. SIGTERM makes the
 * program exit with 0. */

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* The second release has the same path in its image, and another name at the same address. */
#if RELEASE == 2
#define price_basket price_basket_with_coupons
#endif

static volatile unsigned long state = 1;

/* A macro, so that the time is spent in the function that uses it. */
#define WORK(units)                             \
    for (long i = 0; i < (units) * 10000L; i++) \
        state = state * 6364136223846793005UL + 1

void price_basket(void) { WORK(6); }

void sign_payment(void) { WORK(3); }

void render_receipt(void) { WORK(1); }

void handle_checkout(void)
{
    price_basket();
    sign_payment();
    render_receipt();
}

void rank_results(void) { WORK(10); }

void unseal_secret(void) { WORK(10); }

void migrate_schema(void) { WORK(10); }

void forward_request(void) { WORK(10); }

static const struct {
    const char *name;
    void (*handle)(void);
} services[] = {
    {"checkout", handle_checkout}, {"search", rank_results},   {"vault", unseal_secret},
    {"migrate", migrate_schema},   {"proxy", forward_request},
};

void call_middleware(int layers, void (*handle)(void))
{
    if (layers > 0)
        call_middleware(layers - 1, handle);
    else
        handle();
}

static long now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000L + now.tv_nsec / 1000;
}

static void serve(void (*handle)(void), int percent)
{
    for (;;) {
        /* Periods of uneven length, so that no sampling rate keeps step with them. */
        long period_us = 50000 + rand() % 50000, busy_us = period_us * percent / 100;
        for (long end_us = now_us() + busy_us; now_us() < end_us;)
            call_middleware(40, handle);
        usleep(period_us - busy_us);
    }
}

/* A container's first process gets no signal that it has no handler for. */
static void end(int number) { _exit(0); }

int main(int count, char **words)
{
    const char *name = count > 1 ? words[1] : "checkout";
    int percent = count > 2 ? atoi(words[2]) : 10;
    signal(SIGTERM, end);
    for (size_t i = 0; i < sizeof services / sizeof *services; i++)
        if (!strcmp(name, services[i].name) && percent >= 0 && percent <= 100)
            serve(services[i].handle, percent);
    fputs("usage: app [checkout|search|vault|migrate|proxy [PERCENT]]\n", stderr);
    return 2;
}
