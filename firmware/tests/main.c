/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Runs each test in a process of its own, so that one failure hides no other.
 */

#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "test.h"

static struct {
	const char *name;
	void (*run)(void);
} tests[256];
static int count;

void add_test(const char *name, void (*run)(void))
{
	tests[count].name  = name;
	tests[count++].run = run;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void)
{
	int failed = 0, status;

	for (int i = 0; i < count; i++) {
		double start = now();

		fflush(stdout);
		if (!fork()) {
			/* A deadlock is a failure too. */
			alarm(300);
			mock_reset();
			tests[i].run();
			exit(0);
		}
		wait(&status);
		printf("test %s ... %s <%.3fs>\n", tests[i].name,
		       status ? "FAILED" : "ok", now() - start);
		failed += status != 0;
	}
	printf("firmware: %d passed, %d failed\n", count - failed, failed);
	return failed || !count;
}
