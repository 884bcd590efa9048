/* Running the tasks of a job at once. No two tasks write one number, so results repeat exactly. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED
#endif

typedef void Work(const void *job, int64_t task, void *scratch);

/* Calls `work` for each task. Each thread takes the next one that is left, and has aligned scratch memory of its own.
 * Not 0 if memory runs out. */
int run_tasks(Work *work, const void *job, int64_t tasks, int64_t threads, size_t scratch_bytes);
