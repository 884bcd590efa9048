#include "threads.h"

#include <stdatomic.h>
#include <stdlib.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#endif
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#define ALIGNMENT 64

typedef struct {
    Work *work;
    const void *job;
    int64_t tasks;
    size_t scratch_bytes;
    _Atomic int64_t next;
} Queue;

static void *serve(void *argument) {
    Queue *queue = argument;
    char *memory = malloc(queue->scratch_bytes + ALIGNMENT);
    if (!memory) return NULL;
    void *scratch = memory + ALIGNMENT - (uintptr_t)memory % ALIGNMENT;
#ifdef __SSE__
    unsigned flags = _mm_getcsr();
    _mm_setcsr(flags | _MM_FLUSH_ZERO_ON); /* tiny couplings make denormals, which are slow on x86 */
#endif
    for (int64_t task; (task = queue->next++) < queue->tasks;) queue->work(queue->job, task, scratch);
#ifdef __SSE__
    _mm_sfence(); /* streamed stores are not otherwise ordered */
    _mm_setcsr(flags);
#endif
    free(memory);
    return NULL;
}

#ifdef _WIN32
static void CALLBACK serve_in_pool(PTP_CALLBACK_INSTANCE instance, void *queue, PTP_WORK work) { serve(queue); }
#endif

int run_tasks(Work *work, const void *job, int64_t tasks, int64_t threads, size_t scratch_bytes) {
    Queue queue = {work, job, tasks, scratch_bytes, 0};
#ifdef _OPENMP
    /* These are PyTorch's own threads. New ones would have to share the cores with them while they spin. */
#pragma omp parallel for schedule(static, 1) if (threads > 1)
    for (int64_t thread = 0; thread < threads; thread++) serve(&queue);
#elif defined(_WIN32)
    PTP_WORK helpers = CreateThreadpoolWork(serve_in_pool, &queue, NULL);
    for (int64_t thread = 1; helpers && thread < threads; thread++) SubmitThreadpoolWork(helpers);
    serve(&queue);
    if (helpers) WaitForThreadpoolWorkCallbacks(helpers, FALSE), CloseThreadpoolWork(helpers);
#else
    pthread_t helpers[threads];
    int64_t started = 0;
    while (started < threads - 1 && !pthread_create(&helpers[started], NULL, serve, &queue)) started++;
    serve(&queue);
    while (started) pthread_join(helpers[--started], NULL);
#endif
    return queue.next < tasks;
}
