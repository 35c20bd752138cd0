// libcairn: asynchronous I/O on the volumes of a Cairn cluster. docs/guide/c.md is its manual.
//
// A function that returns an int returns a negative errno value if it fails, and cairn_error() then
// says why. Clusters and volumes are for any thread. A queue is for the thread that created it. The
// child of a fork must not use its parent's handles.
//
// SPDX-License-Identifier: Apache-2.0

#ifndef CAIRN_H
#define CAIRN_H

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct cairn_cluster cairn_cluster;
typedef struct cairn_volume cairn_volume;
typedef struct cairn_queue cairn_queue;

// The library's release, such as "0.2.0".
const char *cairn_version(void);

// The message of this thread's latest call that failed, or "". It is valid until the next one.
const char *cairn_error(void);

// Logging

#define CAIRN_LOG_OFF 0
#define CAIRN_LOG_ERROR 1
#define CAIRN_LOG_WARNING 2
#define CAIRN_LOG_INFO 3
#define CAIRN_LOG_DEBUG 4

// Takes one line, without a newline. It is called on any thread, and on several at once. It must
// not call the library.
typedef void (*cairn_log_fn)(void *context, int level, const char *line);

// Sends the process's messages up to `level` to `log`, or to standard error if `log` is NULL. Once
// this returns, the previous function is not called again. The default is CAIRN_LOG_WARNING, NULL.
int cairn_set_log(int level, cairn_log_fn log, void *context);

// Clusters

// Connects to the cluster that the cairn.toml at `config` describes, or if that is NULL, the one at
// $CAIRN_CONFIG. Volumes are attached under the name `holder`, or if that is NULL, under a new
// name. It blocks, and fails after a few seconds without a leading master.
int cairn_connect(const char *config, const char *holder, cairn_cluster **cluster);

// Frees the handle, unless it is NULL. The connection ends with its last volume and queue.
void cairn_disconnect(cairn_cluster *cluster);

// Volumes

// Takes the volume's one read-write attachment. Without this flag the handle can only read.
#define CAIRN_VOLUME_WRITE 1u

// Opens the volume NAME or the snapshot NAME@SNAPSHOT. It blocks. All of the cluster's queues can
// use the handle, and a second one with CAIRN_VOLUME_WRITE is refused with -EBUSY.
int cairn_volume_open(cairn_cluster *cluster, const char *name, unsigned flags,
                      cairn_volume **volume);

// The size in bytes. It follows a resize within seconds, and never blocks.
uint64_t cairn_volume_size(const cairn_volume *volume);

// Releases the attachment and frees the handle, unless it is NULL. It blocks. While the volume has
// requests in flight it does nothing, and returns -EBUSY. After any other error the handle is gone,
// and the connection keeps trying to detach the volume for as long as it lasts.
int cairn_volume_close(cairn_volume *volume);

// Queues

#define CAIRN_DEPTH_MAX 65536u

// While at most four requests are in flight, completions keep coming quickly and no other thread
// needs the core, cairn_queue_wait polls for a moment before it sleeps. That trades CPU time for
// latency.
#define CAIRN_QUEUE_SPIN 1u

typedef struct cairn_completion {
    // What the request was submitted with.
    void *context;
    // Why it failed, or NULL. It is valid until the queue's next wait, or its destruction.
    const char *message;
    // 0, or a negative errno value. There are no short transfers.
    int result;
} cairn_completion;

// Creates a queue for the calling thread, with room for `depth` requests whose completions have not
// been returned. On any other thread, calls with the queue fail with -EPERM.
int cairn_queue_create(cairn_cluster *cluster, unsigned depth, unsigned flags, cairn_queue **queue);

// Sends what has been submitted, and does the queue's other work; requests progress only in this
// call. Stores up to `max` completions, and returns their number. It waits until there are `min`,
// or none is left to come, or `timeout_ns` has passed. A negative timeout never passes, and signals
// do not end the wait. With a `min` of 0 it does not wait.
int cairn_queue_wait(cairn_queue *queue, cairn_completion *completions, unsigned min, unsigned max,
                     int64_t timeout_ns);

// Returns a descriptor that is readable whenever the queue needs a cairn_queue_wait, which may then
// find no completion. Only poll it: it belongs to the queue, and every call returns the same one.
int cairn_queue_fd(cairn_queue *queue);

// Frees the queue, unless it is NULL, and abandons its requests. Their buffers are not touched
// again. An abandoned write, zeroing or discard may still take effect, so its volume fails new
// requests with -ESTALE until it is closed and opened again.
int cairn_queue_destroy(cairn_queue *queue);

// Requests
//
// These calls only queue a request, and never block. If they return 0, it gets exactly one
// completion. They return -EAGAIN if the queue is full. Offsets and lengths are in bytes, and need
// no alignment. Overlapping changes of one queue take effect in the order of submission. A read
// sees the changes that had completed before it was submitted.

// The most that one request reads or writes.
#define CAIRN_TRANSFER_MAX (64u << 20)

// The buffers must stay valid until the completion is returned. The array `iov` need not.
int cairn_read(cairn_queue *queue, cairn_volume *volume, uint64_t offset, void *buffer,
               size_t length, void *context);
int cairn_readv(cairn_queue *queue, cairn_volume *volume, uint64_t offset, const struct iovec *iov,
                int count, void *context);

// The data is copied before the call returns, and is durable once the request has succeeded. After
// a failure, any part of it may have been written.
int cairn_write(cairn_queue *queue, cairn_volume *volume, uint64_t offset, const void *buffer,
                size_t length, void *context);
int cairn_writev(cairn_queue *queue, cairn_volume *volume, uint64_t offset, const struct iovec *iov,
                 int count, void *context);

// Makes a range of any length read as zeros, and frees its whole blocks.
int cairn_write_zeroes(cairn_queue *queue, cairn_volume *volume, uint64_t offset, uint64_t length,
                       void *context);

// The same, but on a full cluster it leaves partial blocks alone instead of failing.
int cairn_discard(cairn_queue *queue, cairn_volume *volume, uint64_t offset, uint64_t length,
                  void *context);

// Completes at once, since completed changes are durable. It does not wait for those in flight.
int cairn_flush(cairn_queue *queue, cairn_volume *volume, void *context);

#ifdef __cplusplus
}
#endif

#endif
